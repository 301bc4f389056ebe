"""What the stages hand to each other. None of it holds users' text, so a queue entry can outlive a purge."""

from .base import Record, Value

BANDS = (0, 1, 2)


def band_of(priority: int) -> int:
    """Band 0 runs first."""
    return 1 + (priority > 0) - (priority < 0)


class RequestHeader(Value):
    """Which request this is, and how it is to be delivered."""

    tenant: str
    id: str
    run: str
    """Tells this use of the id from any other. It becomes the `result_id`."""
    request_sha256: str
    received_at: float
    deadline: float
    band: int = 1
    rank: int | None = None
    stream: bool = True
    traceparent: str | None = None


class WorkItem(Record):
    """A request waiting for a stage. Its large parts are in the jobs stream, at these sequences."""

    ticket: RequestHeader
    fingerprint: str
    """Of the model and format for which it was admitted."""
    job: tuple[int, ...]
    grammar: tuple[int, ...] = ()
    timer: int = 0
    log_after: int = 0
    job_after: int = 0
    """Sequences that precede the log and the job. A search from 0 costs the broker more the more it holds."""


class Timer(Record):
    ticket: RequestHeader


class QueuePosition(Record):
    """Where a request waits, so that one which ends early can be taken out of line."""

    item: int
    timer: int


class Trial(Record):
    """A suspect's step is running."""

    deaths: int
    """How many workers it has killed so far."""
