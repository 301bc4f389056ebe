"""A request's `tokens` log: opening it once, and ending it once from whichever stage gets there first."""

import logging
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from ...schemas.errors import Failure, Stage, failure
from ...schemas.events import Usage
from ...schemas.results import Message, Result
from ...schemas.tokens import EarlyCancel, End, LogRecord, Open, parse_record
from ...schemas.work import QueuePosition, RequestHeader, WorkItem
from ..broker.layout import Streams
from ..broker.stream import Conflict, Stored
from .events import EventWriter

log = logging.getLogger(__name__)

# Tells a place from the pieces of a job, which share its subject and may hold any bytes.
_IS_PLACE = "Headrace-Place"


def timed_out(stage: Stage) -> Failure:
    return failure("timeout", stage, "The request did not finish within its `timeout_s`.", "timeout_s")


def broke(stage: Stage) -> Failure:
    return failure("internal", stage, "The server failed on this request. The operator's log has the cause.")


def kills_workers(stage: Stage) -> Failure:
    return failure("internal", stage, "Workers died repeatedly while running this request alone, so it was ended.")


def own_record(ticket: RequestHeader, stored: Stored | None) -> LogRecord | None:
    """None also for a record of another run under the same id."""
    return record if stored and (record := parse_record(stored.data)).run == ticket.run else None


class RequestLog:
    def __init__(self, streams: Streams, *, model: str, events_retention_s: float, log_retention_s: float) -> None:
        self._streams, self._model = streams, model
        self._events_retention_s, self._log_retention_s = events_retention_s, log_retention_s
        self._subjects = streams.connection.subjects

    def subject(self, ticket: RequestHeader) -> str:
        return self._subjects.stored("tokens", ticket.tenant, ticket.id)

    async def append(self, ticket: RequestHeader, record: LogRecord, *, after: int) -> int:
        return await self._streams.tokens.append(self.subject(ticket), record.encode(), after=after)

    async def read(self, ticket: RequestHeader, after: int = 0) -> tuple[list[LogRecord], int]:
        """This run's records and the sequence of the last. There are none if its log is gone."""
        # Most logs are still one record long, and the broker finds a subject's last message without a search.
        tail = await self._streams.tokens.last(self.subject(ticket))
        if tail and isinstance(last := parse_record(tail.data), Open) and last.run == ticket.run:
            return [last], tail.seq
        stored = [each async for each in self._streams.tokens.read(self.subject(ticket), after)]
        records = [record for each in stored if (record := parse_record(each.data)).run == ticket.run]
        return (records, stored[-1].seq) if records and isinstance(records[0], Open) else ([], 0)

    async def tail(self, ticket: RequestHeader) -> LogRecord | None:
        """This run's last record, unless its log is gone."""
        return own_record(ticket, await self._streams.tokens.last(self.subject(ticket)))

    async def is_open(self, ticket: RequestHeader) -> bool:
        return not isinstance(await self.tail(ticket), End | None)

    async def open(self, ticket: RequestHeader, metadata: dict[str, Any] | None) -> int | None:
        """Start the log, and give its sequence if there is anything to admit: not for a repeated or a cancelled id."""
        # In this order: a cancel that has left its queue has left its mark in the log.
        cancelled = await self._streams.cancels.last(self._subjects.cancel(ticket.tenant, ticket.id)) is not None
        after = 0
        while True:
            try:
                opening = Open(run=ticket.run, ticket=ticket, metadata=metadata, cancelled=cancelled)
                start = await self.append(ticket, opening, after=after)
                break
            except Conflict as conflict:
                tail, after = conflict.tail, 0
            if tail is None:
                continue
            last = parse_record(tail.data)
            if last.run == ticket.run:  # This very message, delivered again.
                if not isinstance(last, Open | End):
                    return None  # Decode has it already.
                cancelled |= isinstance(last, End) or last.cancelled
                start = tail.seq
                break
            if await self._has_lapsed(ticket, tail):
                await self._streams.tokens.purge(self.subject(ticket), before=tail.seq + 1)
            elif isinstance(last, EarlyCancel):
                cancelled, after = True, tail.seq
            else:
                log.info("the id was used before, so nothing runs")
                return None
        if cancelled:
            await self.end(ticket)
        return None if cancelled else start

    async def cancel(self, tenant: str, id: str) -> None:
        subject = self._subjects.stored("tokens", tenant, id)
        opening = await self._opening(subject)
        if opening is None:
            try:
                await self._streams.tokens.append(subject, EarlyCancel().encode(), after=0)
            except Conflict:
                opening = await self._opening(subject)
        if opening:
            await self.end(opening.ticket)

    async def end(self, ticket: RequestHeader, why: Failure | None = None, *, forced: bool = False) -> None:
        """End a request with a failure or as cancelled, unless it has ended already.

        Once decode has claimed it, detokenize writes the ending. `forced` is for when detokenize cannot.
        """
        tail = await self._streams.tokens.last(self.subject(ticket))
        opening = None
        while tail and (last := parse_record(tail.data)).run == ticket.run:
            if isinstance(last, End):
                if forced:
                    await self.write_terminal_event(ticket, "error", why)
                elif not last.decoded:
                    await self.write_terminal_event(ticket, last.reason, last.failure, opening)
                return
            opening = last if isinstance(last, Open) else None
            end = End(run=ticket.run, reason="error" if why else "cancelled", failure=why, decoded=not opening)
            try:
                tail = Stored(await self.append(ticket, end, after=tail.seq), tail.subject, end.encode())
            except Conflict as conflict:
                tail = conflict.tail
        await self.end_if_expired(ticket)

    async def end_if_expired(self, ticket: RequestHeader) -> None:
        """For a request whose log is gone. Purged, it is owed nothing; outlived by an outage, it is owed an ending."""
        expired = time.time() - ticket.received_at >= self._log_retention_s
        if expired and not await EventWriter(self._streams, ticket).has_result():
            await self.write_terminal_event(ticket, "error", timed_out("decode"))

    async def write_terminal_event(
        self, ticket: RequestHeader, reason: str, why: Failure | None, opening: Open | None = None
    ) -> None:
        """Write the ending of a request that has no text to show."""
        opening = opening or await self._opening(self.subject(ticket))
        if opening and opening.run != ticket.run:
            return  # The id has passed to another request, and its events with it.
        outlet = EventWriter(self._streams, ticket)
        await outlet.catch_up()
        metadata, usage = opening.metadata if opening else None, Usage(prompt_tokens=await outlet.prompt_tokens())
        await outlet.end(self.result(ticket, metadata, reason, why, usage, Message()))
        # Last, because the item may be what would bring us back here after a crash.
        for place in await self.delete_job(ticket):
            await self._streams.timers.delete(place.timer)
            await self._streams.work.delete(place.item)

    async def note_place(self, item: WorkItem, seq: int) -> None:
        """Say where in the work stream the item waits, unless the request has moved on."""
        subject, place = (
            self._subjects.job(item.ticket.tenant, item.ticket.id),
            QueuePosition(item=seq, timer=item.timer),
        )
        last_piece = (item.grammar or item.job)[-1]
        with suppress(Conflict):
            await self._streams.jobs.append(subject, place.encode(), after=last_piece, headers={_IS_PLACE: "1"})

    async def delete_job(self, ticket: RequestHeader, after: int = 0) -> list[QueuePosition]:
        """Once the ending is stored. A hand-off that was repeated has left copies, and they go too."""
        deleted = await self._streams.jobs.delete_subject(self._subjects.job(ticket.tenant, ticket.id), after)
        return [QueuePosition.model_validate_json(stored.data) for stored in deleted if stored.header(_IS_PLACE)]

    async def discard(self, item: WorkItem) -> None:
        """Delete what this very item names, which is safe even if the id has passed to another request."""
        for seq in (*item.job, *item.grammar):
            await self._streams.jobs.delete(seq)
        await self._streams.timers.delete(item.timer)

    def result(
        self,
        ticket: RequestHeader,
        metadata: dict[str, Any] | None,
        finish_reason: str,
        why: Failure | None,
        usage: Usage,
        message: Message,
    ) -> Result:
        return Result(
            tenant=ticket.tenant,
            id=ticket.id,
            result_id=ticket.run,
            request_sha256=ticket.request_sha256,
            model=self._model,
            metadata=metadata,
            received_at=datetime.fromtimestamp(ticket.received_at, UTC),
            finished_at=datetime.now(UTC),
            finish_reason="error" if why else finish_reason,
            usage=usage,
            error=why,
            message=message,
        )

    async def _opening(self, subject: str) -> Open | None:
        tail = await self._streams.tokens.last(subject)
        if tail is None or isinstance(last := parse_record(tail.data), EarlyCancel):
            return None
        if isinstance(last, Open):
            return last
        stored = await self._streams.tokens.next(subject)
        if stored and isinstance(parse_record(stored.data), EarlyCancel):
            stored = await self._streams.tokens.next(subject, stored.seq)
        return record if stored and isinstance(record := parse_record(stored.data), Open) else None

    async def _has_lapsed(self, ticket: RequestHeader, tail: Stored) -> bool:
        """Whether an earlier use of the id is over and past the events' retention, which frees the id."""
        return (
            isinstance(parse_record(tail.data), End | EarlyCancel)
            and time.time() - tail.stored_at >= self._events_retention_s
            and await self._streams.out.last(self._subjects.stored("out", ticket.tenant, ticket.id)) is None
        )
