"""Detokenize's loop: follow a request's `tokens` log from its start, and write the events that `out` lacks."""

import anyio
from anyio.abc import TaskStatus

from ...schemas.events import Event, Usage
from ...schemas.job import Job
from ...schemas.tokens import End, Open, Tokens, parse_record
from ...schemas.work import Ticket, WorkItem
from ...stages.compile.verifier import Verifier
from ...stages.detokenize import Detokenizer
from ..broker.lanes import StageLanes
from ..broker.queue import Delivery, Outcome, Queue
from ..broker.stream import Follower
from ..outlet import Outlet
from .base import Context, ItemWorker
from .reaper import Reaper

_CAPACITY = 8192
_RECORDS_BETWEEN_YIELDS = 64


class DetokenizeWorker(ItemWorker):
    stage = "detokenize"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._verifier = Verifier()
        self._following: set[str] = set()
        lanes = StageLanes(self.streams.work, self.stage)
        self._queue = Queue(lanes, self.handle, capacity=_CAPACITY, lease_s=self.settings.lease)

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
        if ticket.run in self._following:
            return Outcome.DONE  # A duplicate of an item that we hold.
        self._following.add(ticket.run)
        try:
            follower = Follower(self.streams.tokens, self.ledger.subject(ticket))
            async with self.link.subscribe(self.subjects.live("tokens", ticket.tenant, ticket.id), follower.hear):
                outlet = Outlet(self.streams, ticket)
                await outlet.catch_up()
                if not outlet.ended:
                    await self._narrate(ticket, await self.load_job(item), follower, outlet)
        finally:
            self._following.discard(ticket.run)
        await self.ledger.discard(item)
        return Outcome.DONE

    async def _narrate(self, ticket: Ticket, job: Job, follower: Follower, outlet: Outlet) -> None:
        detokenizer = Detokenizer(job, self.startup.dialect, call_id_seed=ticket.run)
        opening, end, cached_tokens = None, None, None
        while end is None:
            events: list[Event] = []
            batch = await follower.more()
            for count, stored in enumerate(batch, 1):
                record = parse_record(stored.data)
                if record.run != ticket.run:
                    continue
                if isinstance(record, Open):
                    opening = record
                elif isinstance(record, End):
                    end = record
                elif isinstance(record, Tokens):
                    events += detokenizer.feed(record.ids, record.logprobs)
                    cached_tokens = record.cached_tokens if cached_tokens is None else cached_tokens
                if count % _RECORDS_BETWEEN_YIELDS == 0:
                    await anyio.lowlevel.checkpoint()  # A long replay must not stall the other streams.
            if (batch and opening is None) or (not batch and await self.ledger.tail(ticket) is None):
                await self.ledger.end_if_expired(ticket)
                return
            await outlet.emit(events + detokenizer.flush() if end else events)

        message, why = detokenizer.message(), end.failure
        reason = "error" if end.reason == "error" else detokenizer.finish_reason(end.reason)
        if reason in ("stop", "tool_calls"):
            why = await self._verifier.verify(job.turn, message, tenant=ticket.tenant)
        usage = Usage(
            prompt_tokens=len(job.prompt),
            completion_tokens=detokenizer.completion_tokens,
            reasoning_tokens=detokenizer.reasoning_tokens,
            cached_tokens=cached_tokens or 0,
        )
        assert opening is not None
        await outlet.end(self.ledger.result(ticket, opening.metadata, reason, why, usage, message))
