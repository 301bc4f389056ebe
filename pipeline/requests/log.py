"""The request log in the broker: a request's subject in the `tokens` stream. `state.py` has its rules.

Invariant: every record goes through `RequestLog.append`, which stores it only if the table allows it in the state that
the log is in at that moment. Everything else here is idempotent, so any worker can redo it after another has crashed.
"""

import json
import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import accumulate

import anyio

from ...schemas.errors import LOST_MESSAGE, Failure, failure, timed_out
from ...schemas.events import Timings, Usage
from ...schemas.results import Message, Metadata, Result
from ...schemas.tokens import EarlyCancel, End, LogRecord, Open, Tokens, parse_record
from ...schemas.work import RequestHeader
from ..broker.layout import Streams
from ..broker.stream import Conflict, Stored
from ..observability.metrics import DROPPED
from .events import EventWriter, is_terminal
from .jobs import clean_up
from .state import LogStatus, RequestState, Writer

log = logging.getLogger(__name__)

# A purge removes the log, and the job directly after it.
_JOB_IS_PURGED_WITHIN_S = 1.0


def catch_up(state: RequestState, tail: Stored | None) -> RequestState:
    """Move the state to the log's last message, unless it is there already."""
    if (seq := tail.seq if tail else 0) != state.seq:
        state.skip_to(parse_record(tail.data) if tail else None, seq)
    return state


def _timings(received_at: float, claimed_at: float | None, first_token_at: float | None, now: float) -> Timings:
    """The times come from several machines' clocks, so each is kept from falling before the one before it."""
    moments = accumulate((received_at, claimed_at or first_token_at or now, first_token_at or now, now), max)
    _, queued, first_token, total = (round(1000 * (each - received_at), 1) for each in moments)
    return Timings(queued_ms=queued, first_token_ms=first_token if first_token_at else None, total_ms=total)


class RequestLog:
    def __init__(self, streams: Streams, *, model: str, events_retention_s: float, log_retention_s: float) -> None:
        self._streams, self._tokens, self._model = streams, streams.tokens, model
        self._events_retention_s, self._log_retention_s = events_retention_s, log_retention_s

    def subject(self, header: RequestHeader) -> str:
        return self._tokens.subject(header.tenant, header.id)

    async def append(self, subject: str, state: RequestState, record: LogRecord) -> bool:
        """Compare-and-set until the record is stored (True) or the table forbids it (False). Updates `state`.

        Raises `NoRoom` for tokens that the stream cannot take.
        """
        while prepared := state.prepare(record):
            data = prepared.encode()
            if isinstance(record, Tokens):
                await self._tokens.room.take(len(data), held=state.written_bytes)
                state.written_bytes += len(data)
            try:
                state.apply(prepared, await self._tokens.append(subject, data, after=state.seq), own=True)
                return True
            except Conflict as conflict:
                tail = conflict.tail
            if tail and isinstance(record, Open) and await self._id_is_free_again(record.ticket, tail):
                await self._delete_up_to(subject, tail.seq)
                tail = None
            catch_up(state, tail)
        return False

    async def peek(self, header: RequestHeader, writer: Writer) -> RequestState:
        """The state as far as the last record shows it, which is enough to end the request."""
        return catch_up(RequestState(header.run, writer), await self._tokens.last(self.subject(header)))

    async def refresh(self, subject: str, state: RequestState) -> None:
        catch_up(state, await self._tokens.last(subject))

    async def read(self, header: RequestHeader, after: int = 0) -> tuple[RequestState, list[int]]:
        """Read the whole log, as a claim requires. Returns the state, empty if the log is gone, and the tokens."""
        state, tokens = RequestState(header.run, "claimant"), list[int]()
        # Most logs are still one record long, and the broker finds a subject's last message without a search.
        tail = await self._tokens.last(self.subject(header))
        if tail and isinstance(last := parse_record(tail.data), Open) and last.run == header.run:
            state.apply(last, tail.seq)
            return state, tokens
        async for stored in self._tokens.read(self.subject(header), after):
            state.apply(record := parse_record(stored.data), stored.seq)
            if isinstance(record, Tokens) and state.has_log:
                tokens += record.ids
                state.closed_at = next((each.start for each in record.closings or () if each.is_last), state.closed_at)
        return (state, tokens) if state.opening else (RequestState(header.run, "claimant"), [])

    async def open(self, header: RequestHeader, metadata: Metadata, refusal: Failure | None = None) -> int | None:
        """Open the log. Returns the `open` record's sequence, or None if there is nothing to admit.

        With a `refusal`, the request ends at once.
        """
        if self._tokens.connection.is_to_old_cluster and await self._is_used_without_a_log(header):
            # Below, the record would be written and then deleted. Each replica of 2.9 judges for itself whether the
            # subject is empty, and one that differs from the others numbers all later messages differently.
            await self._report_reuse(header)
            return None
        # The cancels queue is read before the log, because a cancel leaves that queue only once it is in the log.
        cancelled = await self._streams.cancels.last(self._streams.cancels.subject(header.tenant, header.id))
        state = RequestState(header.run, "admission")
        opening = Open(run=header.run, ticket=header, metadata=metadata, cancelled=cancelled is not None)
        await self.append(self.subject(header), state, opening)  # On a redelivery, the log is open already.
        # This is asked after the append, since the cleaner may have deleted the id's log just before it.
        is_open = state.status is LogStatus.OPEN
        if is_open and await self._has_ended_before(header.tenant, header.id, header.received_at):
            await self._report_reuse(header)
            if (await self.peek(header, "admission")).seq == state.seq:
                await self._delete_up_to(self.subject(header), state.seq)
            return None
        if is_open and state.opening and not (refusal or cancelled or state.opening.cancelled):
            return state.seq
        if state.status in (LogStatus.OPEN, LogStatus.ENDED):
            await self.end(header, "admission", refusal)
        elif state.status is LogStatus.OTHER_RUN:
            await self._report_reuse(header)
        return None

    async def _is_used_without_a_log(self, header: RequestHeader) -> bool:
        is_used = await self._has_ended_before(header.tenant, header.id, header.received_at)
        return is_used and await self._tokens.last(self.subject(header)) is None

    async def _report_reuse(self, header: RequestHeader) -> None:
        """The same body again is a retry. Another body is lost, and its publisher has only had a receipt."""
        results = self._streams.results
        if (opening := await self._find_opening(self.subject(header))) and opening.run != header.run:
            first_sha256 = opening.ticket.request_sha256
        else:
            stored = await results.last(results.subject(header.tenant, header.id))
            first_sha256 = json.loads(stored.data)["request_sha256"] if stored else header.request_sha256
        if first_sha256 == header.request_sha256:
            log.info("the id was used before, so nothing runs")
        else:
            log.warning("dropped a request, because its id was used for another body")
            DROPPED.labels("reused_id").inc()

    async def cancel(self, tenant: str, id: str) -> None:
        subject = self._tokens.subject(tenant, id)
        opening = await self._find_opening(subject)
        received_at, run = (opening.ticket.received_at, opening.run) if opening else (time.time(), None)
        if await self._has_ended_before(tenant, id, received_at, ignoring=run):
            return  # If there is a log, admission is about to delete it.
        if opening is None and not await self.append(subject, RequestState("", "reaper"), EarlyCancel()):
            opening = await self._find_opening(subject)
        if opening:
            await self.end(opening.ticket, "reaper")

    async def end(
        self, header: RequestHeader, writer: Writer, why: Failure | None = None, *, job: Sequence[int] = ()
    ) -> None:
        """End the request with a failure, or without one as cancelled. If it has ended already, that ending stands.

        A caller that will drop the request's work item gives the item's `job`, in case the log is missing.
        """
        state = await self.peek(header, writer)
        end = End(run=header.run, reason="error" if why else "cancelled", failure=why, decoded=False)
        await self.append(self.subject(header), state, end)
        if state.end is None:
            await self.end_without_log(header, job)
        elif state.owes_terminal_event:
            # Detokenize calls this only when it cannot produce the text, so its failure replaces the logged ending.
            end = end if writer == "detokenize" else state.end
            await self._write_terminal_event(header, end.reason, end.failure, state.opening)

    async def end_without_log(self, header: RequestHeader, job: Sequence[int]) -> None:
        """End a request whose log aged out while no stage ran, or was lost by the broker. A purged one stays gone."""
        events = EventWriter(self._streams, header)
        await events.catch_up()
        if result := await events.stored_result():
            if time.time() - result.finished_at.timestamp() < self._events_retention_s:  # Later the id is free again.
                await events.end_as_stored(result)
        elif time.time() - header.received_at >= self._log_retention_s:
            await self._write_terminal_event(header, "error", timed_out("decode"), None)
        elif job and await self._outlasts_a_purge(header, job[-1]):
            log.error("the broker has lost the request's log, so the request ends with internal")
            await self._write_terminal_event(header, "error", failure("internal", "decode", LOST_MESSAGE), None)

    async def _outlasts_a_purge(self, header: RequestHeader, job_part: int) -> bool:
        jobs = self._streams.jobs
        for pause_s in (0, _JOB_IS_PURGED_WITHIN_S):
            await anyio.sleep(pause_s)
            if await jobs.get_parts(jobs.subject(header.tenant, header.id), [job_part]) is None:
                return False
        return True

    def result(
        self,
        header: RequestHeader,
        metadata: Metadata,
        reason: str,
        why: Failure | None,
        usage: Usage,
        reply: Message,
        claimed_at: float | None = None,
        first_token_at: float | None = None,
    ) -> Result:
        now = time.time()
        return Result(
            tenant=header.tenant,
            id=header.id,
            result_id=header.run,
            request_sha256=header.request_sha256,
            model=self._model,
            metadata=metadata,
            received_at=datetime.fromtimestamp(header.received_at, UTC),
            finished_at=datetime.fromtimestamp(now, UTC),
            finish_reason="error" if why else reason,
            usage=usage,
            timings=_timings(header.received_at, claimed_at, first_token_at, now),
            error=why,
            message=reply,
        )

    async def _write_terminal_event(
        self, header: RequestHeader, reason: str, why: Failure | None, opening: Open | None
    ) -> None:
        """Write the result and the terminal event of a request that gets no more text than its events have."""
        opening = opening or await self._find_opening(self.subject(header))
        if opening and opening.run != header.run:
            return  # Another request now has the id, and with it the events subject.
        events = EventWriter(self._streams, header)
        await events.catch_up()
        metadata, usage = opening.metadata if opening else None, Usage(prompt_tokens=await events.prompt_tokens())
        await events.end(self.result(header, metadata, reason, why, usage, await events.text_so_far()))
        # This comes last, because after a crash it is the queued item that makes a worker redo the steps above.
        await clean_up(self._streams, header)

    async def _find_opening(self, subject: str) -> Open | None:
        tail = await self._tokens.last(subject)
        if tail is None or isinstance(last := parse_record(tail.data), EarlyCancel):
            return None
        if isinstance(last, Open):
            return last
        stored = await self._tokens.next(subject)
        if stored and isinstance(parse_record(stored.data), EarlyCancel):
            stored = await self._tokens.next(subject, stored.seq)
        return record if stored and isinstance(record := parse_record(stored.data), Open) else None

    async def _has_ended_before(self, tenant: str, id: str, received_at: float, ignoring: str | None = None) -> bool:
        """Whether the id is still used by a request that has ended. Its log may be gone, so its result is read."""
        results, out = self._streams.results, self._streams.out
        if result := await results.last(results.subject(tenant, id)):
            if ignoring and Result.model_validate_json(result.data).result_id == ignoring:
                return False
            if received_at - result.stored_at < self._events_retention_s:
                return True
        # A refusal's result may have made room for others, or never have been stored.
        last_event = await out.last(out.subject(tenant, id))
        return last_event is not None and is_terminal(last_event.data)

    async def _delete_up_to(self, subject: str, last_seq: int) -> None:
        seqs = [stored.seq async for stored in self._tokens.read(subject) if stored.seq < last_seq]
        await self._tokens.delete_all(seqs)
        await self._tokens.delete_all([last_seq])

    async def _id_is_free_again(self, header: RequestHeader, tail: Stored) -> bool:
        """Whether the log is that of an earlier use of the id, which has ended and whose events have aged out."""
        return (
            isinstance(last := parse_record(tail.data), End | EarlyCancel)
            and last.run != header.run
            and time.time() - tail.stored_at >= self._events_retention_s
            and await self._streams.out.last(self._streams.out.subject(header.tenant, header.id)) is None
        )
