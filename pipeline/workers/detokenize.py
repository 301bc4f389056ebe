"""Detokenize's loop: follow a request's `tokens` log from its start, and write the events that `out` lacks."""

import anyio
from anyio.abc import TaskStatus

from ...parsers.output_format import OutputFormat
from ...schemas.events import Event, Usage
from ...schemas.job import Job
from ...schemas.tokens import End, Open, Tokens, parse_record
from ...schemas.work import WorkItem
from ...stages.detokenize import Detokenizer
from ...stages.grammar.validator import SchemaValidator
from ..broker.partitions import StageLanes
from ..broker.reader import Follower
from ..broker.stream import Stored
from ..broker.work_queue import Delivery, Outcome, WorkQueue
from ..requests.events import EventWriter
from ..requests.log import own_record
from ..requests.quarantine import Quarantine
from .base import Context, ItemWorker
from .reaper import Reaper

_CAPACITY = 8192
_RECORDS_BETWEEN_YIELDS = 64


class _ResponseBuilder:
    """What one run's records have said so far."""

    def __init__(self, job: Job, output_format: OutputFormat, run: str) -> None:
        self.job, self._run = job, run
        self.detokenizer = Detokenizer(job, output_format, call_id_seed=run)
        self.opening: Open | None = None
        self.end: End | None = None
        self._cached_tokens: int | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.job.prompt),
            completion_tokens=self.detokenizer.completion_tokens,
            reasoning_tokens=self.detokenizer.reasoning_tokens,
            cached_tokens=self._cached_tokens or 0,
        )

    async def read(self, batch: list[Stored]) -> list[Event]:
        events: list[Event] = []
        for count, stored in enumerate(batch, 1):
            record = parse_record(stored.data)
            if record.run != self._run:
                continue
            if isinstance(record, Tokens):
                events += self.detokenizer.feed(record.ids, record.logprobs)
                self._cached_tokens = record.cached_tokens if self._cached_tokens is None else self._cached_tokens
            elif isinstance(record, Open):
                self.opening = record
            elif isinstance(record, End):
                self.end = record
                events += self.detokenizer.flush()
            if count % _RECORDS_BETWEEN_YIELDS == 0:
                await anyio.lowlevel.checkpoint()  # A long replay must not stall the other streams.
        return events


class DetokenizeWorker(ItemWorker):
    stage = "detokenize"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._verifier = SchemaValidator()
        self._trials = Quarantine(self.streams.jobs, self.stage)
        self._following: dict[str, int] = {}
        lanes = StageLanes(self.streams.work, self.stage)
        self._queue = WorkQueue(lanes, self.handle, capacity=_CAPACITY, lease_s=self.settings.lease)

    @property
    def held(self) -> int:
        return self._queue.held

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        async with self._verifier, anyio.create_task_group() as tasks:
            await tasks.start(Reaper(self.context).serve)
            await tasks.start(self._queue.serve)
            task_status.started("")

    async def work_on(self, item: WorkItem, delivery: Delivery) -> Outcome:
        ticket = item.ticket
        # Only ever the later of two items is dropped, or two workers could each drop the one that the other holds.
        if self._following.get(ticket.run, delivery.seq) < delivery.seq:
            return Outcome.DONE
        self._following[ticket.run] = delivery.seq
        try:
            follower = Follower(self.streams.tokens, self.request_log.subject(ticket), item.log_after)
            async with self.connection.listen(self.subjects.live("tokens", ticket.tenant, ticket.id), follower.hear):
                outlet = EventWriter(self.streams, ticket)
                await outlet.catch_up()
                if not outlet.ended:
                    await self._narrate(item, delivery.attempt, follower, outlet)
        finally:
            self._following.pop(ticket.run, None)
        if outlet.ended:
            await self.request_log.delete_job(ticket, item.job_after)
            await self.streams.timers.delete(item.timer)
        else:
            await self.request_log.discard(item)
        return Outcome.DONE

    async def _narrate(self, item: WorkItem, attempt: int, follower: Follower, outlet: EventWriter) -> None:
        ticket = item.ticket
        # Whatever killed an earlier worker is in the log by now, so the replay is the whole of the trial.
        async with self._trials.around("replay", ticket.run, attempt):
            narration = _ResponseBuilder(await self.load_job(item), self.startup.output_format, ticket.run)
            batch = await follower.more()
            events = await narration.read(batch)
        while True:
            if narration.opening is None or not (batch or own_record(ticket, follower.last)):
                await self.request_log.end_if_expired(ticket)
                return
            await outlet.emit(events)
            if end := narration.end:
                break
            batch = await follower.more()
            await self._trials.stand_back()
            events = await narration.read(batch)

        message, why = narration.detokenizer.message(), end.failure
        reason = "error" if end.reason == "error" else narration.detokenizer.finish_reason(end.reason)
        if reason in ("stop", "tool_calls"):
            why = await self._verifier.verify(narration.job.turn, message, tenant=ticket.tenant)
        assert narration.opening is not None
        await outlet.end(
            self.request_log.result(ticket, narration.opening.metadata, reason, why, narration.usage, message)
        )
