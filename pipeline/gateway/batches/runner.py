"""Takes batches from the work stream and runs them. When a gateway dies, its lease lapses and another goes on."""

import logging
import secrets
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NamedTuple

import anyio

from ....schemas.errors import Failure, leaves_of
from ....schemas.objects import BatchItem, StoredBatch, batch_file_ids
from ....schemas.subjects import last_token_of
from ...api.openai.objects import MAX_BATCH_LINES
from ...batch.entries import Entry
from ...broker.fair_scheduler import Partition
from ...broker.partitions import StagePartitions
from ...broker.stream import Conflict
from ...broker.work_queue import Delivery, Disposition, WorkQueue
from ...observability.logging import about_request
from ...workers.turns import TenantTurns
from ..bodies import bytes_held
from ..deployments import Deployments
from ..kept_logprobs import KeptLogprobs
from ..store import Vanished
from .lines import Answer, LineRunner, Runnable, unanswered
from .progress import BatchFailed, Fenced, Progress
from .reading import InputFile

log = logging.getLogger(__name__)

_CAPACITY = 16
_CAPACITY_OF_A_TENANT = 2
# A line takes one place, and one more for each further choice and for each so many bytes.
_PLACES = 128
_BYTES_OF_A_PLACE = 64 * 1024
_FLUSH_INTERVAL_S = 1.0
# A batch's record follows its item, and the route gives up on the broker sooner than this.
_RECORD_FOLLOWS_WITHIN_S = 35.0


class _Limits(NamedTuple):
    """The batches share these. Calls have their own, because a batch may wait hours for room to store its answers."""

    logprobs: KeptLogprobs
    large_lines: TenantTurns
    """For a line that is larger than all of its batch's places."""


class _Line(NamedTuple):
    entry: Entry
    prepared: Runnable | Answer | None
    """None once no more lines may run."""
    choices: int
    size: int

    @property
    def places(self) -> int:
        return min(self.choices + self.size // _BYTES_OF_A_PLACE, _PLACES)


def batch_queue(deployments: Deployments, lease_s: float) -> WorkQueue:
    limits = _Limits(KeptLogprobs(), TenantTurns(1, free_up_to=_PLACES * _BYTES_OF_A_PLACE))

    async def handle(delivery: Delivery) -> Disposition:
        item, tenant = BatchItem.model_validate_json(delivery.data), last_token_of(delivery.subject)
        with about_request(tenant, item.id, None):
            return await _run_batch(deployments, limits, tenant, item.id, delivery.stored_at)

    def room_for(partition: Partition, held: Counter[Partition]) -> int:
        return min(1, _CAPACITY - held.total(), _CAPACITY_OF_A_TENANT - held[partition])

    partitions = StagePartitions(deployments.home.streams.work, "gateway")
    return WorkQueue(partitions, handle, capacity=_CAPACITY, lease_s=lease_s, spread=True, room_for=room_for)


async def _run_batch(deployments: Deployments, limits: _Limits, tenant: str, id: str, queued_at: float) -> Disposition:
    store = deployments.home.store
    while True:
        if (found := await store.get(tenant, "batch", id, StoredBatch)) is None:
            if time.time() - queued_at > _RECORD_FOLLOWS_WITHIN_S:
                return Disposition.ACK
            await anyio.sleep(0.1)
            continue
        if found[0].ended_at:
            return Disposition.ACK
        claimed = found[0].model_copy(update={"owner": secrets.token_hex(8)})
        with suppress(Conflict):
            progress = Progress(store, tenant, claimed, await store.put(tenant, "batch", id, claimed, after=found[1]))
            break
    lines = LineRunner(deployments, tenant, claimed, is_first_run=found[0].owner is None)
    disposition = Disposition.ACK
    try:
        await _BatchRun(deployments, limits, tenant, progress, lines).run()
    except* Fenced as group:
        if any(isinstance(each, Fenced) and each.purged for each in leaves_of(group)):
            await lines.cancel_all()
            for file_id in batch_file_ids(id):
                await store.delete(tenant, "data", file_id)
        else:
            log.info("fenced: another gateway has claimed the batch")
            disposition = Disposition.NO_REPLY
    return disposition


class _BatchRun:
    def __init__(
        self, deployments: Deployments, limits: _Limits, tenant: str, progress: Progress, lines: LineRunner
    ) -> None:
        self._deployments, self._store, self._tenant = deployments, deployments.home.store, tenant
        self._progress, self._lines, self._limits = progress, lines, limits
        self._places = anyio.Semaphore(_PLACES)
        self._running: set[anyio.CancelScope] = set()
        self._outcome = "completed"
        self._maybe_sent_before = progress.batch.lines_taken + _PLACES if progress.batch.in_progress_at else 0

    async def run(self) -> None:
        progress = self._progress
        if progress.batch.outcome is None:
            why = None
            try:
                await self._answer_lines()
            except* BatchFailed as group:
                why = next(each.why for each in leaves_of(group) if isinstance(each, BatchFailed))
            except* Vanished:
                why = _fault("file_gone", "The input file has expired, or was purged.")
            await self._lines.cancel_all()
            outcome = "cancelled" if progress.batch.cancelling_at else "failed" if why else self._outcome
            await progress.update(outcome=outcome, failure=why, finalizing_at=int(time.time()))
        batch = progress.batch
        ends_at = (batch.finalizing_at or 0) + batch.output_lifetime_s
        for file in (batch.output, batch.errors):
            if file.size:
                await self._store.add_file(
                    self._tenant, file.model_copy(update={"expires_at": min(file.expires_at, ends_at)})
                )
        emptied = {name: getattr(batch, name).model_copy(update={"parts": ()}) for name in ("output", "errors")}
        await progress.update(ended_at=int(time.time()), **emptied)
        log.info("the batch is %s: %d lines answered, and %d failed", batch.outcome, batch.completed, batch.failed)

    async def _answer_lines(self) -> None:
        progress = self._progress
        if (file := await self._store.file(self._tenant, progress.batch.input_file_id)) is None:
            raise Vanished
        reader = InputFile(self._store, self._tenant, file)
        if progress.batch.in_progress_at is None:
            await progress.update(total=_checked_count(await reader.count_lines()), in_progress_at=int(time.time()))
        await self._deployments.refresh()
        finished = anyio.Event()
        async with anyio.create_task_group() as flushing:
            flushing.start_soon(self._flush_until, finished)
            async with anyio.create_task_group() as tasks, aclosing(reader.entries()) as entries:
                number = 0
                async for entry in entries:
                    if progress.take(number):
                        line = self._line_of(entry)
                        for _ in range(line.places):
                            await self._places.acquire()
                        tasks.start_soon(self._answer, number, line)
                    number += 1
            finished.set()
        await progress.flush()

    def _line_of(self, entry: Entry) -> _Line:
        prepared = None if self._progress.early_outcome else self._lines.prepare(entry)
        if isinstance(prepared, Runnable):
            translation = prepared.translation
            return _Line(entry, prepared, len(translation.call.choices), bytes_held(translation))
        return _Line(entry, prepared, 1, len(entry.body))

    async def _answer(self, number: int, line: _Line) -> None:
        async with AsyncExitStack() as until_stored:
            await self._progress.add(number, await self._answer_of(number, line, until_stored))
        for _ in range(line.places):
            self._places.release()

    async def _answer_of(self, number: int, line: _Line, until_stored: AsyncExitStack) -> Answer:
        """The answer is in memory until it is stored, so what it takes of the limits is given back only then."""
        entry, answer = line.entry, None
        if isinstance(line.prepared, Answer):
            return line.prepared
        if line.prepared and not self._progress.early_outcome:
            with anyio.CancelScope() as scope:
                self._running.add(scope)
                await until_stored.enter_async_context(self._limits.large_lines.turn(self._tenant, line.size))
                keep = until_stored.enter_context(self._limits.logprobs.for_call(self._tenant))
                answer = await self._lines.answer(number, entry, line.prepared, keep)
            self._running.remove(scope)
        if answer is None:
            self._outcome = self._progress.early_outcome or "expired"
            await self._lines.cancel(number)
            if number < self._maybe_sent_before:
                await self._lines.cancel_leftover(number, entry)
            answer = Answer(entry.failed(unanswered(self._outcome)))
        return answer

    async def _flush_until(self, finished: anyio.Event) -> None:
        """It is not cancelled at the end, because a flush that is cut off may or may not have been stored."""
        while not finished.is_set():
            await self._progress.flush()
            if self._progress.early_outcome:
                for scope in self._running:
                    scope.cancel()
            with anyio.move_on_after(_FLUSH_INTERVAL_S):
                await finished.wait()


def _checked_count(lines: int) -> int:
    if not lines:
        raise BatchFailed(_fault("empty_file", "The input file has no lines."))
    if lines > MAX_BATCH_LINES:
        raise BatchFailed(_fault("too_many_tasks", f"The input file has over {MAX_BATCH_LINES:,} lines. Split it."))
    return lines


def _fault(code: str, message: str) -> Failure:
    return Failure(code=code, stage="gateway", message=message, retryable=False, param="input_file_id")
