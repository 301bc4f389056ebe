"""What the gateway keeps in the objects stream, under `<prefix>.object.<tenant>.<kind>.<id>`."""

from typing import Any, Literal

from .base import Record
from .errors import Failure
from .events import Usage

ObjectKind = Literal["response", "file", "data", "batch"]
"""`data` holds the bytes of the file with the same id."""

BATCH_PREFIX = "batch_"


class StoredResponse(Record):
    """A call of /v1/responses. Its output is the result of the request that has its id."""

    id: str
    request_sha256: str
    created_at: int
    settings: dict[str, Any]
    """The fields that every form of the response repeats."""
    messages: list[dict[str, Any]]
    """The whole conversation without the instructions, so that it does not depend on an earlier response."""
    encodes_reasoning: bool = False
    logprobs: bool = False


class StoredFile(Record):
    id: str
    filename: str
    purpose: str
    created_at: int
    expires_at: int
    size: int = 0
    parts: tuple[int, ...] = ()
    """The sequences of its bytes. Messages of its `data` subject that are not listed are no part of it."""


class StoredBatch(Record):
    """A batch's whole state. Each change is a compare-and-set, after which the record before it is deleted."""

    id: str
    endpoint: str
    input_file_id: str
    metadata: dict[str, str]
    created_at: int
    expires_at: int
    output_lifetime_s: int
    output: StoredFile
    errors: StoredFile
    owner: str | None = None
    """The gateway's claim. Another claim fences it."""
    total: int = 0
    lines_taken: int = 0
    lines_open: tuple[int, ...] = ()
    """The lines before `lines_taken` that neither file answers yet. Lines count from 0, without the blank ones."""
    completed: int = 0
    failed: int = 0
    usage: Usage = Usage()
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finalizing_at: int | None = None
    outcome: Literal["completed", "failed", "expired", "cancelled"] | None = None
    """Set with `finalizing_at`, once the two files are final."""
    failure: Failure | None = None
    ended_at: int | None = None


class BatchItem(Record):
    """A batch that has not ended, in the gateway's part of the work stream."""

    id: str
    input_file_id: str


def batch_file_ids(batch_id: str) -> tuple[str, str]:
    """Of its output and its errors."""
    name = batch_id.removeprefix(BATCH_PREFIX)
    return f"file-{name}-output", f"file-{name}-errors"
