"""The pipeline's pure parts: turns, timers, histories and the joining of events."""

from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.broker.fair_scheduler import FairScheduler, Lane
from headrace.pipeline.broker.timers import next_look_ms
from headrace.pipeline.requests.events import merge, split
from headrace.pipeline.requests.history import read_history
from headrace.schemas.events import Content, Reasoning, ReasoningEnd, ToolCallDelta
from headrace.schemas.tokens import Claim, Cleared, ReasoningEnded, Release, Tokens

OURS = {"run": "r", "owner": "o"}
DEATH = Claim(**OURS, item=1)
LONE_DEATH = Claim(**OURS, item=1, alone=True)
RELEASE = Release(**OURS)


def test_a_lane_keeps_its_place_and_room_is_shared():
    rota, (urgent, one, two) = FairScheduler(), (Lane(0, "urgent"), Lane(1, "one"), Lane(1, "two"))
    for lane in (one, two, one, urgent):
        rota.add(lane)
    assert [rota.take(8) for _ in range(3)] == [(urgent, 8), (one, 4), (two, 8)]
    assert not rota


@given(st.floats(0, 43200), st.floats(1.7e9, 1.8e9))
def test_a_timer_fires_just_after_its_deadline_in_few_looks(timeout_s, now):
    deadline, looks = now + timeout_s, 0
    while now < deadline:
        now, looks = next_look_ms(deadline, now) / 1000, looks + 1
        assert looks <= 8
    assert now - deadline <= 0.25


def test_timers_share_few_subjects():
    assert len({next_look_ms(1.7e9 + tenths / 10, 1.7e9) for tenths in range(0, 432_000, 3)}) < 100


def verdict(*records):
    history = read_history(records)
    return "condemned" if history.condemned else "suspect" if history.suspect else "free"


def test_only_dying_alone_condemns():
    assert verdict(DEATH) == verdict(*[DEATH, RELEASE] * 5) == "free"
    assert verdict(*[DEATH] * 9) == verdict(DEATH, DEATH, LONE_DEATH, LONE_DEATH, RELEASE) == "suspect"
    assert verdict(DEATH, DEATH, LONE_DEATH, LONE_DEATH) == "condemned"
    assert verdict(DEATH, DEATH, LONE_DEATH, LONE_DEATH, Cleared(**OURS)) == "free"


def test_a_history_joins_the_tokens_of_all_owners():
    ended = ReasoningEnded(**OURS, reasoning_tokens=1, cause="marker")
    history = read_history([DEATH, Tokens(**OURS, ids=(5, 6)), ended, DEATH, Tokens(**OURS, ids=(7,))])
    assert (history.tokens, history.transitions, history.abandoned) == ([5, 6, 7], 1, True)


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
