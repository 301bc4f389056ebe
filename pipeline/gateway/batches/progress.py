"""Writes a running batch's answers and its record.

Invariant: a line is answered by the one compare-and-set that both lists its bytes in a file and takes it off the open
lines. So each line is in exactly one file, once, however many gateways have run the batch.
"""

import time
from typing import Any

import anyio

from ....schemas.errors import Failure
from ....schemas.objects import StoredBatch
from ...broker.stream import PART_BYTES, Conflict
from ..store import NoShare, ObjectStore
from .lines import Answer, total_usage

_ROOM_POLL_S = 2.0
_NO_ROOM = Failure(
    code="overloaded",
    stage="gateway",
    message="The tenant's share of the storage had no room for the rest of the answers.",
    retryable=True,
)


class Fenced(Exception):
    """Another gateway has claimed the batch, or with `purged` it is gone."""

    def __init__(self, *, purged: bool) -> None:
        self.purged = purged


class BatchFailed(Exception):
    def __init__(self, why: Failure) -> None:
        self.why = why


class Progress:
    def __init__(self, store: ObjectStore, tenant: str, batch: StoredBatch, seq: int) -> None:
        self._store, self._tenant, self._seq = store, tenant, seq
        self.batch = batch
        """As it is stored."""
        self._taken, self._open = batch.lines_taken, set(batch.lines_open)
        self._answers: dict[int, Answer] = {}
        self._answer_bytes = 0
        self._writing = anyio.Lock()

    @property
    def early_outcome(self) -> str | None:
        """Why no more lines may run."""
        return "cancelled" if self.batch.cancelling_at else "expired" if time.time() >= self.batch.expires_at else None

    def take(self, number: int) -> bool:
        """Call it for each line in order. Says whether the line still needs an answer."""
        if number >= self._taken:
            self._taken = number + 1
            self._open.add(number)
        return number in self._open

    async def add(self, number: int, answer: Answer) -> None:
        async with self._writing:
            self._answers[number] = answer
            self._answer_bytes += len(answer.line)
            if self._answer_bytes >= PART_BYTES:
                await self._flush()

    async def flush(self) -> None:
        """Store the answers that wait, and notice a cancel, a purge or another gateway's claim."""
        async with self._writing:
            await (self._flush() if self._answers else self._refresh())

    async def update(self, **changes: Any) -> None:
        while True:
            batch = self.batch.model_copy(update=changes)
            try:
                self._seq = await self._store.put(self._tenant, "batch", batch.id, batch, after=self._seq)
            except Conflict:
                await self._refresh()
            else:
                self.batch = batch
                return

    async def _refresh(self) -> None:
        found = await self._store.get(self._tenant, "batch", self.batch.id, StoredBatch)
        if found is None or found[0].owner != self.batch.owner:
            raise Fenced(purged=found is None)
        self.batch, self._seq = found

    async def _flush(self) -> None:
        await self._wait_for_room()
        batch, answers = self.batch, self._answers.values()
        usages = [each.usage for each in answers if each.usage is not None]
        output = b"".join(each.line for each in answers if each.usage is not None)
        errors = b"".join(each.line for each in answers if each.usage is None)
        files = {
            "output": await self._store.extended(self._tenant, batch.output, output),
            "errors": await self._store.extended(self._tenant, batch.errors, errors),
        }
        self._open -= self._answers.keys()
        await self.update(
            **files,
            lines_taken=self._taken,
            lines_open=tuple(sorted(self._open)),
            completed=batch.completed + len(usages),
            failed=batch.failed + len(answers) - len(usages),
            usage=total_usage([batch.usage, *usages]),
        )
        self._answers, self._answer_bytes = {}, 0

    async def _wait_for_room(self) -> None:
        while True:
            try:
                return await self._store.take_room(self._tenant, self._answer_bytes)
            except NoShare:
                if self.early_outcome:
                    raise BatchFailed(_NO_ROOM) from None
            await anyio.sleep(_ROOM_POLL_S)
            await self._refresh()
