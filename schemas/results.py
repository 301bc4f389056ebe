"""The whole outcome of a request, stored once."""

from datetime import datetime
from typing import Any, Literal

from .base import Record, Value, ValueWithNulls
from .errors import Failure
from .events import Done, Event, Timings, Usage

Metadata = dict[str, Any] | None


class FunctionCall(Value):
    name: str
    arguments: str


class ToolCall(Value):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(ValueWithNulls):
    """An assistant message, ready to append to the next request."""

    role: Literal["assistant"] = "assistant"
    content: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] | None = None


class Takeover(Value):
    """Another decode worker went on with the request."""

    cause: str
    """`death` if the last one stopped responding, or `handover` if it gave the request back."""
    after_tokens: int
    at_ms: float | None = None
    """From the broker's receipt of the request."""


class Result(Record):
    tenant: str
    id: str
    result_id: str
    request_sha256: str
    model: str
    metadata: Metadata = None
    received_at: datetime
    finished_at: datetime
    finish_reason: str
    usage: Usage
    stop_reason: str | int | None = None
    timings: Timings | None = None
    """Absent only in a result that release 1 stored."""
    shortened: tuple[str, ...] | None = None
    confidence: dict[str, float] | None = None
    takeovers: tuple[Takeover, ...] | None = None
    """The last 32, if there were any."""
    error: Failure | None = None
    message: Message | None = None
    """Absent only where the message is too large for one broker message, and then stored in pieces."""
    message_parts: tuple[int, ...] | None = None
    """The sequences of those pieces in the parts stream."""

    def as_done(self) -> Done:
        return Done(**{name: value for name, value in self if name in Done.model_fields.keys() - Event.model_fields})
