"""Keeps a deployment's stored responses, files and batches, and holds each tenant to its share of the room."""

import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import TypeVar

import anyio

from ...schemas.base import Record
from ...schemas.objects import ObjectKind, StoredFile
from ...schemas.subjects import is_name, last_token_of
from ..api.openai.errors import HttpError
from ..broker.connection import ApiError
from ..broker.layout import NO_STREAM, Streams
from ..broker.room import MESSAGE_OVERHEAD_BYTES
from ..broker.stream import PART_BYTES, Conflict, Stream
from ..observability.metrics import EVICTED
from ..requests.backpressure import tenants_allowance
from ..storage.census import Census

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)

_HEADER_BYTES = 256
_MAX_RUNNING_SKIPPED = 256
_LOG_INTERVAL_S = 60.0
# A gateway stores a response and then its request, and it gives up on the broker sooner than this.
_SUBMITTED_WITHIN_S = 120


class NoShare(HttpError):
    def __init__(self) -> None:
        message = "This tenant has used its share of the storage. Delete some files or responses, or try again later."
        super().__init__(429, "overloaded", message, retryable=True)


class Vanished(Exception):
    """A file's bytes have expired, or were purged."""


def new_name() -> str:
    """The part of an id after its prefix. Names sort by the time at which they were made."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


class ObjectStore:
    """Its methods wait for as long as the broker is down. An id may be any text that a caller sent."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self.stream = streams, streams.objects
        self._census = Census(self.stream)
        self._log_at = -math.inf

    async def serve(self) -> None:
        await self._census.serve()

    async def retention_s(self) -> int:
        return int(min(await self._streams.retention_s("objects"), 100 * 365 * 86400))

    async def get(self, tenant: str, kind: ObjectKind, id: str, model: type[R]) -> tuple[R, int] | None:
        """The record and its sequence."""
        try:
            stored = await self.stream.last(self.stream.subject(tenant, kind, id)) if is_name(id) else None
        except ApiError as error:
            if error.code != NO_STREAM:
                raise
            return None
        return (model.model_validate_json(stored.data), stored.seq) if stored else None

    async def put(self, tenant: str, kind: ObjectKind, id: str, record: Record, *, after: int = 0) -> int:
        """Replace the record whose sequence is `after`, or raise `Conflict`. It takes no room: see `take_room`."""
        data, limit = record.encode(), self.stream.connection.max_payload - _HEADER_BYTES
        if len(data) > limit:
            raise HttpError(413, "too_large", f"The {kind} is over {limit} bytes, the broker's limit for a message.")
        seq = await self.stream.append(self.stream.subject(tenant, kind, id), data, after=after)
        if after:
            await self.stream.delete(after)
        return seq

    async def delete(self, tenant: str, kind: ObjectKind, id: str) -> None:
        await self.stream.delete_subject(self.stream.subject(tenant, kind, id))

    async def ids(self, tenant: str, kind: ObjectKind) -> list[str]:
        return list(map(last_token_of, await self.stream.counts(self.stream.subject(tenant, kind, "*"), timeout=10)))

    async def file(self, tenant: str, id: str) -> StoredFile | None:
        if (found := await self.get(tenant, "file", id, StoredFile)) is None:
            return None
        if found[0].expires_at > time.time():
            return found[0]
        await self.delete_file(tenant, found[0])
        return None

    async def add_file(self, tenant: str, file: StoredFile) -> None:
        with suppress(Conflict):  # A batch's files are added again after a takeover.
            await self.put(tenant, "file", file.id, file)

    async def delete_file(self, tenant: str, file: StoredFile) -> None:
        await self.delete(tenant, "file", file.id)
        await self.stream.delete_all(file.parts)

    async def extended(self, tenant: str, file: StoredFile, data: bytes) -> StoredFile:
        """Store more of a file's bytes. They are part of it once the caller stores the record that this returns."""
        subject, starts = self.stream.subject(tenant, "data", file.id), range(0, len(data), PART_BYTES)
        parts = [await self.stream.add(subject, data[at : at + PART_BYTES]) for at in starts]
        return file.model_copy(update={"size": file.size + len(data), "parts": (*file.parts, *parts)})

    async def content(self, tenant: str, id: str, parts: Sequence[int]) -> AsyncGenerator[bytes]:
        for seq in parts:
            if (data := await self.stream.get_parts(self.stream.subject(tenant, "data", id), [seq])) is None:
                raise Vanished
            yield data

    async def take_room(self, tenant: str, size: int) -> None:
        """Raises `NoShare`. With `drop-events`, a tenant that is at its share makes room from its oldest responses."""
        info, size = await self.stream.info(), size + MESSAGE_OVERHEAD_BYTES
        used, limit = info["state"]["bytes"], info["config"]["max_bytes"]
        allowed = tenants_allowance(limit if limit > 0 else math.inf, used)
        if used + size <= allowed or await self._census.held_by(tenant, used) + size <= allowed:
            return
        if self._streams.when_full == "refuse" or not await self._evict_responses(tenant, size):
            self._complain("%s is nearly full, so a tenant is refused; raise --storage-size with `headrace init`")
            raise NoShare

    async def has_ended(self, tenant: str, response_id: str, stored_at: float) -> bool:
        """Whether a stored response has its result, or never will, because the broker has nothing of its request."""

        async def is_in(stream: Stream) -> bool:
            return await stream.last(stream.subject(tenant, response_id)) is not None

        if await is_in(self._streams.results):
            return True
        # A request passes through these in order, and is in the next before it leaves one.
        is_recent = time.time() - stored_at < _SUBMITTED_WITHIN_S
        return not (is_recent or await is_in(self._streams.requests) or await is_in(self._streams.tokens))

    async def _evict_responses(self, tenant: str, size: int) -> bool:
        after = skipped = 0
        while size > 0 and skipped < _MAX_RUNNING_SKIPPED:
            if (stored := await self.stream.next(self.stream.subject(tenant, "response", "*"), after)) is None:
                break
            after = stored.seq
            if not await self.has_ended(tenant, last_token_of(stored.subject), stored.stored_at):
                skipped += 1
            elif await self.stream.delete(stored.seq):  # Otherwise a concurrent call has taken that room.
                size -= len(stored.data) + MESSAGE_OVERHEAD_BYTES
                EVICTED.labels("response").inc()
                self._complain("%s is nearly full, so a tenant's oldest stored responses are removed to make room")
        return size <= 0

    def _complain(self, message: str) -> None:
        if anyio.current_time() >= self._log_at:
            self._log_at = anyio.current_time() + _LOG_INTERVAL_S
            log.warning(message, self.stream.name)
