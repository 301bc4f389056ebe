import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.api.openai.encoder import ResponseEncoder, StreamEncoder
from headrace.pipeline.api.openai.parser import parse_call
from headrace.schemas.events import Accepted, Content, Done, Event, Logprob, Reasoning, ToolCallDelta, Usage
from support.http import asking, read_events, texts_of

AWKWARD = st.sampled_from([*'a \0\n\r"\\\x85\u2028\u2029é🧭', "data: [DONE]", "%b", "\\u0000"])
BODIES = {"chat": asking("Hi"), "text": {"prompt": "Hi"}}


def reply(kind, events, endpoint="chat", **fields):
    call = parse_call(endpoint, json.dumps(BODIES[endpoint] | fields).encode(), {}, "m")
    writer = kind(call, "m", 0)
    events = [Accepted(prompt_tokens=1), *events, Done(finish_reason="stop", usage=Usage())]
    text = (b"".join(writer.take(0, event) for event in events) + writer.finish()).decode()
    return read_events(text) if kind is StreamEncoder else json.loads(text)


@pytest.mark.parametrize("endpoint", BODIES)
@given(pieces=st.lists(st.lists(AWKWARD, min_size=1).map("".join), max_size=4))
def test_any_text_arrives_as_it_was(endpoint, pieces):
    events = [*(Reasoning(text=piece) for piece in pieces), *(Content(text=piece) for piece in pieces)]
    (whole,) = reply(ResponseEncoder, events, endpoint)["choices"]
    assert (whole["message"]["content"] if endpoint == "chat" else whole["text"]) == "".join(pieces)
    streamed = reply(StreamEncoder, events, endpoint)
    assert texts_of(streamed) == {0: "".join(pieces)}
    deltas = [each.get("delta", each) for event in streamed[:-1] for each in event.data["choices"]]
    assert [delta["reasoning_content"] for delta in deltas if "reasoning" in delta] == pieces


def test_two_tool_calls_are_named_once_each():
    events = [
        ToolCallDelta(index=0, call_id="a", name="f", arguments="{"),
        ToolCallDelta(index=0, arguments="}"),
        ToolCallDelta(index=1, call_id="b", name="g", arguments="{}"),
    ]
    calls = [{"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}} for id, name in ("af", "bg")]
    message = reply(ResponseEncoder, events)["choices"][0]["message"]
    assert (message["content"], message["tool_calls"]) == (None, calls)
    deltas = [event.data["choices"][0]["delta"] for event in reply(StreamEncoder, events)[:-1]]
    assert deltas[2:] == [
        {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
        {"tool_calls": [{"index": 1, **calls[1]}]},
        {},
    ]


def test_legacy_offsets_count_characters_across_chunks():
    def entries(*pieces):
        return tuple(Logprob(token=each.decode(errors="replace"), logprob=-1, bytes=tuple(each)) for each in pieces)

    events = [
        Content(text="a🧭", logprobs=entries(b"a", b"\xf0\x9f", b"\xa7\xad")),
        Content(text="bc", logprobs=entries(b"b", b"c")),
    ]
    assert reply(ResponseEncoder, events, "text", logprobs=0)["choices"][0]["logprobs"]["text_offset"] == [
        0,
        1,
        2,
        2,
        3,
    ]
    chunks = reply(StreamEncoder, events, "text", logprobs=0)[:2]
    assert [each.data["choices"][0]["logprobs"]["text_offset"] for each in chunks] == [[0, 1, 2], [2, 3]]


@pytest.mark.parametrize("kind", [StreamEncoder, ResponseEncoder])
def test_an_event_of_an_unknown_type_adds_nothing(kind, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "same")
    assert reply(kind, [Event(type="novel")]) == reply(kind, [])
