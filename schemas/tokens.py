"""The records of a request's `tokens` log, which decides who owns the request and how it ends."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from .base import Record, Value
from .errors import Failure
from .work import RequestHeader


class TokenLogprobs(Value):
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """(token id, log probability), likeliest first."""


class EarlyCancel(Record):
    """A cancel that came before its request."""

    type: Literal["early_cancel"] = "early_cancel"
    run: str = ""


class Open(Record):
    type: Literal["open"] = "open"
    run: str
    ticket: RequestHeader
    metadata: dict[str, Any] | None = None
    cancelled: bool = False
    """A cancel was already waiting."""


class Claim(Record):
    """A worker takes the request. A claim that no release or end follows means that the worker died."""

    type: Literal["claim"] = "claim"
    run: str
    owner: str
    """Unique to this claim, so that a writer knows its own record after a lost receipt."""
    item: int
    """The queue entry that it came from. A second entry for one request yields to the first."""
    alone: bool = False
    weights: str | None = None
    """A hash of the worker's weights and arithmetic. Only a worker with the same goes on from its tokens."""


class Release(Record):
    """The owner lets go in good order."""

    type: Literal["release"] = "release"
    run: str
    owner: str


class Cleared(Record):
    """A suspect has run alone for long enough, and did no harm."""

    type: Literal["cleared"] = "cleared"
    run: str
    owner: str


class Tokens(Record):
    type: Literal["tokens"] = "tokens"
    run: str
    owner: str
    ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] | None = None
    cached_tokens: int | None = None


class ReasoningEnded(Record):
    """The one public record."""

    type: Literal["reasoning_end"] = "reasoning_end"
    run: str
    owner: str
    reasoning_tokens: int
    cause: str


class End(Record):
    type: Literal["end"] = "end"
    run: str
    reason: Literal["stop", "length", "cancelled", "error"]
    failure: Failure | None = None
    decoded: bool
    """Whether decode ever claimed it. If so detokenize writes the ending; if not, whoever reads this record."""


LogRecord = EarlyCancel | Open | Claim | Release | Cleared | Tokens | ReasoningEnded | End
_ANY_RECORD: TypeAdapter[LogRecord] = TypeAdapter(Annotated[LogRecord, Field(discriminator="type")])


def parse_record(data: bytes) -> LogRecord:
    return _ANY_RECORD.validate_json(data)
