"""The detokenize worker: follows a request's log from its start, and writes the events that are not stored yet.

Invariant: of two work items for one request, only the later is ever dropped, so two workers cannot drop both.
"""

from collections import Counter
from functools import partial

import anyio
from anyio.abc import TaskStatus

from ...parsers.output_format import OutputFormat
from ...schemas.errors import LOST_MESSAGE, RequestError
from ...schemas.events import Event, Usage
from ...schemas.job import Job
from ...schemas.tokens import Claim, End, LogRecord, Tokens, parse_record
from ...schemas.work import WorkItem
from ...stages.detokenize import Detokenizer
from ...stages.grammar.validator import SchemaValidator
from ..broker.fair_scheduler import Partition
from ..broker.partitions import StagePartitions
from ..broker.reader import WorkerReader
from ..broker.stream import Stored
from ..broker.work_queue import Delivery, Disposition, WorkQueue
from ..requests.events import EventWriter
from ..requests.jobs import clean_up
from ..requests.log import catch_up
from ..requests.quarantine import Quarantine
from ..requests.state import CRASHES_TO_QUARANTINE, RequestState
from ..requests.takeovers import Takeovers
from .base import Context, ItemWorker
from .interrupter import Interrupter
from .memory_budget import MemoryBudget, Reservation
from .reaper import Reaper
from .turns import TenantTurns

_CAPACITY = 8192
# Starting and ending a request takes some twenty calls to the broker. A backlog that was taken all at once would make
# those time out, and the broker would do little but renew its leases. So no request is taken while this many
# are active, which is all but those that wait for decode or for the final check.
_ACTIVE = 256
# Long replays stay active for long. So the last places go only to a partition that has few.
_ACTIVE_KEPT_FREE, _FEW_ACTIVE = 32, 8
# Events with logprobs take thirty times the memory of their records, so few of a tenant's long batches are parsed.
_SMALL_BATCH_BYTES = 8 * 1024
_LARGE_BATCHES_OF_A_TENANT = 2
_RECORDS_BETWEEN_YIELDS = 64


class ResponseBuilder:
    """Turns one run's log records into events, and keeps what its result needs."""

    def __init__(self, job: Job, output_format: OutputFormat, run: str, interrupter: Interrupter) -> None:
        self.job, self.state, self._interrupter = job, RequestState(run, "detokenize"), interrupter
        self.detokenizer = interrupter.call(lambda: Detokenizer(job, output_format, call_id_seed=run))
        self._cached_tokens, self._first_owner = 0, ""
        self.takeovers = Takeovers()
        self.claimed_at: float | None = None
        self.first_token_at: float | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.job.prompt),
            completion_tokens=self.detokenizer.completion_tokens,
            reasoning_tokens=self.detokenizer.reasoning_tokens,
            cached_tokens=self._cached_tokens,
        )

    async def read(self, batch: list[Stored]) -> list[Event]:
        events: list[Event] = []
        for count, stored in enumerate(batch, 1):
            self.state.apply(record := parse_record(stored.data), stored.seq)
            if not self.state.has_log:
                continue
            if self.state.is_damaged or not self.state.opening:
                raise RequestError("internal", "detokenize", LOST_MESSAGE)
            events += self._interrupter.call(partial(self._feed, record), lambda: self.detokenizer.completion_tokens)
            if count % _RECORDS_BETWEEN_YIELDS == 0:
                await anyio.lowlevel.checkpoint()  # A long replay must not stall the other streams.
        return events

    def _feed(self, record: LogRecord) -> list[Event]:
        self.takeovers.read(record)
        if isinstance(record, Claim):
            self.claimed_at = self.claimed_at or record.at
        if isinstance(record, Tokens):
            self.first_token_at = self.first_token_at or record.at
            self._first_owner = self._first_owner or record.owner
            if record.cached_tokens is not None and record.owner == self._first_owner:
                self._cached_tokens = record.cached_tokens
            self.detokenizer.note(record.chances or (), record.closings or ())
            return self.detokenizer.feed(record.ids, record.logprobs)
        return self.detokenizer.flush() if isinstance(record, End) else []


class DetokenizeWorker(ItemWorker):
    stage = "detokenize"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._validator = SchemaValidator()
        self._interrupter = Interrupter()
        self._quarantine = Quarantine(self.streams.jobs, self.stage)
        self._budget = MemoryBudget()
        self._large = TenantTurns(_LARGE_BATCHES_OF_A_TENANT, free_up_to=_SMALL_BATCH_BYTES)
        self._following: dict[str, int] = {}
        self._queue = WorkQueue(
            StagePartitions(self.streams.work, self.stage),
            self.handle,
            capacity=_CAPACITY,
            lease_s=self.settings.lease,
            room_for=self._room_for,
            may_pull=self._budget.has_room,
        )

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        with self._interrupter.installed():
            async with self._validator, anyio.create_task_group() as tasks:
                await tasks.start(Reaper(self.context).serve)
                await tasks.start(self._queue.serve)
                task_status.started("")

    def _room_for(self, partition: Partition, active: Counter[Partition]) -> int:
        free = _ACTIVE - active.total()
        return min(_CAPACITY - self.held, max(free - _ACTIVE_KEPT_FREE, min(free, _FEW_ACTIVE - active[partition])))

    async def work_on(self, item: WorkItem, delivery: Delivery) -> Disposition:
        header = item.ticket
        if self._following.get(header.run, delivery.seq) < delivery.seq:
            return Disposition.ACK
        self._following[header.run] = delivery.seq
        try:
            with self._budget.reserve(item) as reservation:
                if not reservation.granted.is_set():
                    with self._queue.resting(delivery):
                        await reservation.granted.wait()
                reader = WorkerReader(self.streams.tokens, self.request_log.subject(header), item.log_after)
                live = self.subjects.live("tokens", header.tenant, header.id)
                async with self.connection.listen_raw(live, reader.hear):
                    writer = EventWriter(self.streams, header)
                    await writer.catch_up()
                    if not writer.ended:
                        await self._write_events(item, delivery, reservation, reader, writer)
        finally:
            self._following.pop(header.run, None)
        await clean_up(self.streams, header, item, own=writer.ended)
        return Disposition.ACK

    async def _write_events(
        self, item: WorkItem, delivery: Delivery, reservation: Reservation, reader: WorkerReader, writer: EventWriter
    ) -> None:
        header = item.ticket

        def is_live() -> bool:
            return catch_up(RequestState(header.run, self.stage), reader.last).is_live

        async def write_some() -> bool:
            """Returns False if the log is gone, or has ended at a place that the reader has passed."""
            batch = await reader.read()
            if not (batch or is_live()):  # The answer may have come from a replica that lags, during an election.
                batch = await reader.read()
            async with self._large.turn(header.tenant, sum(len(each.data) for each in batch)):
                await self._quarantine.wait_until_empty()
                events = await response.read(batch)
                if not (response.state.opening and (batch or is_live())):
                    return False
                await writer.emit(events)
            return True

        async with self._quarantine.around("replay", header.run, delivery.attempt):
            job = await self.load_job(item)
            if delivery.attempt > CRASHES_TO_QUARANTINE:
                await self._try_replay(item, job)
            response = ResponseBuilder(job, self.startup.output_format, header.run, self._interrupter)
        while (has_log := await write_some()) and reader.is_behind:
            pass
        if has_log and not response.state.end:
            # Decode's budget limits the requests that run, and none of those may wait here for another to end.
            with self._budget.suspended(reservation), self._queue.resting(delivery):
                while has_log and not response.state.end:
                    has_log = await write_some()
        if not (has_log and (opening := response.state.opening) and (end := response.state.end)):
            await self.request_log.end_without_log(header, item.job)
            return

        writer.check_text()
        message, why = response.detokenizer.message(), end.failure
        reason = "error" if end.reason == "error" else response.detokenizer.finish_reason(end.reason)
        shortened, confidence = self._interrupter.call(partial(response.detokenizer.fields, end.reason))
        if reason in ("stop", "tool_calls") or shortened is not None:
            with self._queue.resting(delivery):
                why = await self._validator.verify(response.job.turn, message, tenant=header.tenant)
        times = response.claimed_at, response.first_token_at
        result = self.request_log.result(header, opening.metadata, reason, why, response.usage, message, *times)
        result = result.model_copy(update={"takeovers": tuple(response.takeovers.found) or None})
        about = {"stop_reason": response.detokenizer.stop_reason, "shortened": shortened, "confidence": confidence}
        await writer.end(result if why else result.model_copy(update=about))

    async def _try_replay(self, item: WorkItem, job: Job) -> None:
        """A record that crashed an earlier worker is in the log by now. Nothing is written, since all others wait."""
        reader = WorkerReader(self.streams.tokens, self.request_log.subject(item.ticket), item.log_after)
        response = ResponseBuilder(job, self.startup.output_format, item.ticket.run, self._interrupter)
        await response.read(await reader.read())
        while reader.is_behind:
            await response.read(await reader.read())
