"""Answers `control.replay.<tenant>`: a page of the tenant's stored messages, or what the broker has of one request.

The right to create a consumer would let a tenant choose the consumer's name and where it delivers, since permissions do
not cover a message's body. Here the tenant comes from the subject, and the answer goes to the question's inbox alone.
An empty answer means that the stage is busy.
"""

import logging
from collections import Counter

import anyio
from anyio.abc import TaskStatus
from pydantic import ValidationError

from ...schemas.errors import failure
from ...schemas.replay import Entry, Page, Presence, ReplayQuestion
from ...schemas.results import Result
from ...schemas.subjects import is_name, last_token_of
from ...schemas.tokens import EarlyCancel, parse_record
from ..broker.connection import Msg
from ..broker.layout import Streams
from ..broker.stream import Stream
from .events import is_terminal

log = logging.getLogger(__name__)

_MAX_IN_FLIGHT = 32
_MAX_IN_FLIGHT_OF_A_TENANT = 8
_MAX_QUESTION_BYTES = 1024
_TIMEOUT_S = 10.0
_HOW_TO_ASK = failure("invalid_request", "admission", 'Send {"id": ..., "stream": "out", "after": 0}.')


class ReplayService:
    def __init__(self, streams: Streams) -> None:
        self._streams, self._connection = streams, streams.connection
        self._in_flight: Counter[str] = Counter()

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        async def receive(message: Msg) -> None:
            tenant = last_token_of(message.subject)
            if not (self._connection.may_answer(message) and is_name(tenant)):
                return
            if self._in_flight.total() >= _MAX_IN_FLIGHT or self._in_flight[tenant] >= _MAX_IN_FLIGHT_OF_A_TENANT:
                await self._connection.publish(message.reply)
            else:
                self._in_flight[tenant] += 1
                tasks.start_soon(self._reply, tenant, message)

        subject = self._connection.subjects.control("replay", "*")
        async with anyio.create_task_group() as tasks, self._connection.subscribe(subject, receive, queue="replay"):
            task_status.started()
            await anyio.sleep_forever()

    async def _reply(self, tenant: str, message: Msg) -> None:
        try:
            with anyio.move_on_after(_TIMEOUT_S):
                await self._connection.publish(message.reply, await self._answer(tenant, message.data))
        except Exception:
            log.exception("a replay was not answered")
        finally:
            self._in_flight -= {tenant: 1}

    async def _answer(self, tenant: str, body: bytes) -> bytes:
        if (question := _parse(body)) is None:
            return b'{"error":%b}' % _HOW_TO_ASK.encode()
        if question.stream is None:
            return (await read_presence(self._streams, tenant, question.id)).encode()
        stream = self._streams.by_kind[question.stream]
        return (await self._page(stream, stream.subject(tenant, question.id), question.after)).encode()

    async def _page(self, stream: Stream, subject: str, after: int | None) -> Page:
        last_seq, limit = (await stream.info())["state"]["last_seq"], self._connection.max_payload
        if after is None or after >= last_seq or (first := await stream.next(subject, after)) is None:
            return Page(max(last_seq, after or 0), [])
        entries = [Entry(first.seq, last_token_of(first.subject), first.data)]
        for each in await stream.page(subject, first.seq, max_bytes=limit):
            entries.append(Entry(each.seq, last_token_of(each.subject), each.data))
        return Page.of(entries, limit)


async def read_presence(streams: Streams, tenant: str, id: str) -> Presence:
    # A request is stored in each of these streams before it leaves the one before, so this order cannot miss it.
    queued, record, event, result = [
        await stream.last(stream.subject(tenant, id))
        for stream in (streams.requests, streams.tokens, streams.out, streams.results)
    ]
    return Presence(
        is_open=bool(queued or (record and not isinstance(parse_record(record.data), EarlyCancel))),
        has_terminal_event=event is not None and is_terminal(event.data),
        result_id=Result.model_validate_json(result.data).result_id if result else None,
    )


def _parse(body: bytes) -> ReplayQuestion | None:
    try:
        question = ReplayQuestion.model_validate_json(body[:_MAX_QUESTION_BYTES])
    except ValidationError:
        return None
    is_legal = is_name(question.id) or (question.id == "*" and question.stream)
    return question if is_legal and (question.after or 0) >= 0 else None
