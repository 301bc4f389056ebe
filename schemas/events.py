"""The events of a request. Stages make the bodies; the log that stores them adds `id` and `seq`."""

import json
from collections.abc import Iterable
from typing import Literal

from .base import Record, Value, ValueWithNulls
from .errors import Failure

ReasoningEndCause = Literal["marker", "budget", "implicit"]
MAX_LOGPROBS_BYTES = 700_000
"""Of one event. With its text, it then fits in a broker message."""


class Usage(Value):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0


class Timings(ValueWithNulls):
    """Milliseconds from the broker's receipt of the request."""

    queued_ms: float
    """Until a decode worker first took it, or until its ending if none did."""
    first_token_ms: float | None = None
    """Null if it got no token."""
    total_ms: float


class TopLogprob(Value):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class Logprob(TopLogprob):
    top_logprobs: tuple[TopLogprob, ...] = ()


def logprobs_bytes(logprobs: Iterable[Logprob]) -> int:
    """An upper bound on their JSON. A token's byte takes up to six characters in `token`, and four in `bytes`."""
    return sum(100 + 10 * len(each.bytes) for logprob in logprobs for each in (logprob, *logprob.top_logprobs))


class Event(Record):
    """What all events have. One of a type that this version does not know is read as a bare `Event`."""

    id: str = ""
    type: str
    seq: int = 0
    request_sha256: str | None = None


class Accepted(Event):
    type: Literal["accepted"] = "accepted"
    prompt_tokens: int
    backend: str | None = None
    checked_at_end: tuple[str, ...] | None = None


class Reasoning(Event):
    type: Literal["reasoning"] = "reasoning"
    text: str


class ReasoningEnd(Event):
    type: Literal["reasoning_end"] = "reasoning_end"
    reasoning_tokens: int
    cause: str


class Content(Event):
    type: Literal["content"] = "content"
    text: str
    logprobs: tuple[Logprob, ...] | None = None


class ToolCallDelta(Event):
    type: Literal["tool_call"] = "tool_call"
    index: int
    arguments: str
    call_id: str | None = None
    name: str | None = None


class Done(Event):
    type: Literal["done"] = "done"
    finish_reason: str
    usage: Usage
    stop_reason: str | int | None = None
    """The stop string or stop token that ended the answer."""
    timings: Timings | None = None
    shortened: tuple[str, ...] | None = None
    """For valid JSON that was closed early: the pointers of the values that were cut short or filled in."""
    confidence: dict[str, float] | None = None


class Error(Failure, Event):
    type: Literal["error"] = "error"
    finish_reason: Literal["error"] = "error"


EVENT_TYPES: dict[str, type[Event]] = {
    kind.model_fields["type"].default: kind
    for kind in (Accepted, Reasoning, ReasoningEnd, Content, ToolCallDelta, Done, Error)
}


def parse_event(data: bytes) -> Event:
    fields = json.loads(data)
    return EVENT_TYPES.get(fields.get("type"), Event).model_validate(fields)
