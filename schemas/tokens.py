"""The records of the request log, in the `tokens` stream. `pipeline/requests/state.py` says who may write which."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from .base import Record, Value
from .errors import Failure
from .results import Metadata
from .work import RequestHeader


class TokenLogprobs(Value):
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """(token id, log probability), likeliest first."""


class Closing(Value):
    """Tokens that were forced, to close an answer early or to leave a loop."""

    start: int
    """How many tokens of the output come before them."""
    tokens: int
    is_last: bool
    """Whether the answer ends with them."""


class EarlyCancel(Record):
    """A cancel that came before its request."""

    type: Literal["early_cancel"] = "early_cancel"
    run: str = ""


class Open(Record):
    type: Literal["open"] = "open"
    run: str
    ticket: RequestHeader
    metadata: Metadata = None
    cancelled: bool = False
    """A cancel arrived before the request was admitted."""


class Claim(Record):
    """A decode worker takes the request. If another claim follows with no release between, that worker crashed."""

    type: Literal["claim"] = "claim"
    run: str
    owner: str
    """Unique to this claim, so that a writer recognises its own record after a lost receipt."""
    item: int
    """The sequence of the work item. Any other item for this request is a duplicate, and is dropped."""
    alone: bool = False
    """The request is in quarantine, and runs with no other on its worker."""
    weights: str | None = None
    """A hash of the worker's weights and arithmetic. Only a worker with the same hash may resume the request."""
    at: float | None = None
    """When it was made, in seconds since 1970."""


class Release(Record):
    """The owner gives the request back without a crash, as when it drains."""

    type: Literal["release"] = "release"
    run: str
    owner: str


class Cleared(Record):
    """A quarantined request has run alone for long enough without a crash, and may join batches again."""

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
    chances: tuple[float, ...] | None = None
    """Each token's probability among those that the grammar allowed. It is 1 for a forced token."""
    closings: tuple[Closing, ...] | None = None
    """Each is in the record that has its first token, or in an earlier one."""
    at: float | None = None
    """In a claim's first record: when it was written, in seconds since 1970."""
    start: int | None = None
    """How many tokens the log has before these. With it a reader notices a record that the broker lost or repeated."""


class ReasoningEnded(Record):
    """Reasoning has ended. This is the only record that is part of the public protocol."""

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
    """Whether decode ever claimed the request. If so, detokenize writes the terminal event."""
    tokens: int | None = None
    """How many tokens the log has. Only the owner knows that."""


LogRecord = EarlyCancel | Open | Claim | Release | Cleared | Tokens | ReasoningEnded | End
_ANY_RECORD: TypeAdapter[LogRecord] = TypeAdapter(Annotated[LogRecord, Field(discriminator="type")])


def parse_record(data: bytes) -> LogRecord:
    return _ANY_RECORD.validate_json(data)
