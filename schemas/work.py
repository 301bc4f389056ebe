"""What the stages hand to each other. None of it holds users' text, so a purge can leave a work item in its queue.

The field names are stored, and so are fixed: `ticket` is the request header, and `band` is the priority class.
"""

from collections.abc import Mapping

from .base import Record, Value


def priority_class_of(priority: int) -> int:
    """Class 0 runs first, then 1, then 2."""
    return 1 + (priority > 0) - (priority < 0)


def dominant_tenant(counts: Mapping[str, int]) -> str | None:
    """The tenant that has several of a worker's requests, and over half. Its priority cannot shut the others out."""
    half = sum(counts.values()) / 2
    return next((tenant for tenant, count in counts.items() if count > max(half, 1)), None)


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
    """A hash of the model and the output format for which the request was admitted."""
    job: tuple[int, ...]
    grammar: tuple[int, ...] = ()
    timer: int = 0
    log_after: int = 0
    job_after: int = 0
    """Sequences just before the log and the job, to search from. A search from 0 slows down as a stream grows."""
    job_memory: int = 0
    """About how many bytes a worker needs to hold the job and its grammar."""
    preferred_worker: str | None = None
    """The decode worker that has the prompt's prefix cached."""


class Timer(Record):
    ticket: RequestHeader


class QueuePosition(Record):
    """The sequences of a request's work item and timer, so that both can be deleted if it ends while it waits."""

    item: int
    timer: int


class QuarantineMarker(Record):
    """Stored while a step of a quarantined request runs."""

    deaths: int
    """How many workers have crashed in this step so far."""
