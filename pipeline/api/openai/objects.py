"""Files and batches as OpenAI's API shows them, and the parameters of a call that lists them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ....schemas.objects import StoredBatch, StoredFile
from ..responses.encoder import describe_usage
from .errors import bad_request

Json = dict[str, Any]

MAX_FILE_BYTES = 200 * 2**20
MAX_BATCH_LINES = 50_000


class Listing(NamedTuple):
    after: str | None
    limit: int
    newest_first: bool

    @classmethod
    def of(cls, query: Mapping[str, str], *, default_limit: int, most: int) -> "Listing":
        limit, order = count_in(query, "limit"), query.get("order", "desc")
        if limit is not None and not 1 <= limit <= most:
            raise bad_request(f"`limit` must be from 1 to {most}.", "limit")
        if order not in ("asc", "desc"):
            raise bad_request("`order` must be asc or desc.", "order")
        return cls(query.get("after"), limit or default_limit, order == "desc")

    def in_order(self, ids: list[str]) -> list[str]:
        """Those after the cursor, which may have been deleted. An id begins with the time at which it was made."""
        ids = sorted(ids, reverse=self.newest_first)
        if self.after is None:
            return ids
        return [id for id in ids if (id < self.after if self.newest_first else id > self.after)]

    def page(self, found: list[Json]) -> Json:
        data = found[: self.limit]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return {"object": "list", "data": data, **ends, "has_more": len(found) > self.limit}


def count_in(fields: Mapping[str, str], name: str) -> int | None:
    """A whole number in a query or a form."""
    if (text := fields.get(name)) is not None and not re.fullmatch("[0-9]{1,15}", text):
        raise bad_request(f"`{name}` must be an integer, from 0 up.", name)
    return None if text is None else int(text)


def describe_file(file: StoredFile) -> Json:
    shown = file.model_dump(include={"id", "filename", "purpose", "created_at", "expires_at"})
    return shown | {"object": "file", "bytes": file.size, "status": "processed"}


def describe_batch(batch: StoredBatch) -> Json:
    outcome, failure = batch.outcome if batch.ended_at else None, batch.failure
    shown = {"id", "endpoint", "input_file_id", "metadata", "created_at", "expires_at"}
    error = failure and {"code": failure.code, "message": failure.message, "param": failure.param, "line": None}
    return {
        **batch.model_dump(include=shown | {"in_progress_at", "cancelling_at", "finalizing_at"}),
        **{
            f"{name}_at": batch.ended_at if name == outcome else None
            for name in ("completed", "failed", "expired", "cancelled")
        },
        "object": "batch",
        "completion_window": "24h",
        "status": outcome or _open_status(batch),
        "output_file_id": batch.output.id if outcome and batch.completed else None,
        "error_file_id": batch.errors.id if outcome and batch.failed else None,
        "errors": error and {"object": "list", "data": [error]},
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": describe_usage(batch.usage),
    }


def _open_status(batch: StoredBatch) -> str:
    if batch.cancelling_at:
        return "cancelling"
    return "finalizing" if batch.finalizing_at else "in_progress" if batch.in_progress_at else "validating"
