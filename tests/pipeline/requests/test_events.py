"""Splitting and merging events."""

from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.requests.events import merge, split
from headrace.schemas.events import Content, Reasoning, ReasoningEnd, ToolCallDelta

_TEXT = st.builds(str.__mul__, st.sampled_from(["a", "\x00", "\U0001f9ed"]), st.sampled_from([1, 5, 20_000, 200_000]))
_EVENT = st.one_of(
    st.builds(Reasoning, text=_TEXT),
    st.builds(Content, text=_TEXT, logprobs=st.none()),
    st.builds(ToolCallDelta, index=st.integers(0, 1), arguments=_TEXT, call_id=st.none(), name=st.none()),
    st.just(ReasoningEnd(reasoning_tokens=1, cause="marker")),
)


def channels(events):
    runs = []
    for event in events:
        key, text = (
            (event.type, getattr(event, "index", None)),
            getattr(event, "text", getattr(event, "arguments", "!")),
        )
        runs.append((key, runs.pop()[1] + text if runs and runs[-1][0] == key else text))
    return runs


@given(st.lists(_EVENT, max_size=6))
def test_splitting_and_merging_keep_the_text_and_fit_a_message(events):
    pieces, written = [piece for event in events for piece in split(event)], []
    while pieces:
        event, count = merge(pieces)
        written.append(event)
        del pieces[:count]
    assert channels(written) == channels(events)
    assert all(len(event.encode()) < 2**19 for event in written)


def test_a_calls_name_comes_once_however_long_its_arguments():
    first, *rest = split(ToolCallDelta(index=0, arguments="a" * 100_000, call_id="c", name="f"))
    assert (first.call_id, first.name) == ("c", "f")
    assert {(piece.call_id, piece.name) for piece in rest} == {(None, None)}
