"""Writes a request's events and its result, each exactly once however many workers try.

Invariant: the events are a function of the request log, so all writers produce the same ones and need no fence. Each
append is a compare-and-set, and a writer that loses skips what the winner has covered. The result is stored before the
terminal event, which is built from the stored result, so the two agree even if they have different writers.

A broker that loses the end of a log breaks that function. So a writer skips events only if their text is its own.
"""

import json
import logging
import re
import zlib
from collections import deque
from collections.abc import Iterable

import anyio

from ...schemas.errors import LOST_MESSAGE, RequestError
from ...schemas.events import (
    MAX_LOGPROBS_BYTES,
    Accepted,
    Content,
    Done,
    Error,
    Event,
    Reasoning,
    ToolCallDelta,
    logprobs_bytes,
)
from ...schemas.results import Message, Result
from ...schemas.work import RequestHeader
from ..broker.layout import Streams
from ..broker.room import NoRoom
from ..broker.stream import PART_BYTES, Conflict, Stored
from ..observability.metrics import ENDINGS

log = logging.getLogger(__name__)

REFUSAL_HEADER = "Headrace-Refusal"
"""Marks the result and the terminal event of a request that was turned away with no work done."""
_TERMINAL = re.compile(rb'\{"v":\d+,"id":"[\w-]+","type":"(done|error)"')
# How long a result without text waits for room in a full stream, before the terminal event is written without it.
_REFUSAL_WAITS_S = 2.0
_RESULT_WAITS_S = 30.0
# During an election a replica that lags may answer, so events count as lost only if they are missing for this long.
_LOST_AFTER_S = 10.0
# How many of the detokenizer's pieces the events cover up to this one. A writer that lags merges several into one.
_COVERED = "Headrace-Covered"
# The CRC-32 of those pieces' text, in hexadecimal. Release 1 wrote none.
_CRC = "Headrace-Crc"
# Both keep an event under the broker's message limit, even if every character needs escaping.
_MAX_EVENT_CHARS = 32 * 1024
_MAX_MERGED_LOGPROBS = 64


def is_terminal(event: bytes) -> bool:
    return _TERMINAL.match(event) is not None


class EventWriter:
    def __init__(self, streams: Streams, header: RequestHeader) -> None:
        self._streams, self._header = streams, header
        self._subject = streams.out.subject(header.tenant, header.id)
        self._results_subject = streams.results.subject(header.tenant, header.id)
        self._trace_headers = {"traceparent": header.traceparent} if header.traceparent else {}
        self._last = self._next_seq = self._covered = self._offered = self._written_bytes = 0
        self._offered_crc = 0
        self._covered_crc: int | None = None
        self._purged = False
        self.ended = False
        """Whether the terminal event is stored."""

    async def catch_up(self) -> None:
        self._adopt(await self._streams.out.last(self._subject))

    async def prompt_tokens(self) -> int:
        """The count in the `accepted` event, or 0 if there is none."""
        find = self._streams.out.next if self._next_seq > 1 else self._streams.out.last
        first = await find(self._subject) if self._last else None
        return int(json.loads(first.data).get("prompt_tokens", 0)) if first else 0

    async def text_so_far(self) -> Message:
        """The reasoning and the content of the stored events."""
        texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        if self._next_seq > 1:
            async for stored in self._streams.out.read(self._subject):
                if (event := json.loads(stored.data))["type"] in texts:
                    texts[event["type"]].append(event["text"])
        return Message(reasoning="".join(texts["reasoning"]) or None, content="".join(texts["content"]) or None)

    async def stored_result(self) -> Result | None:
        return self._own(await self._streams.results.last(self._results_subject))

    async def accept(self, event: Accepted) -> None:
        if self._next_seq == 0:
            await self._append(event, covered=0)

    async def emit(self, events: Iterable[Event]) -> None:
        """Write the next events. Every writer starts from the first, and skips those stored.

        Raises `NoRoom`, or `RequestError` if those stored have another text.
        """
        waiting = deque(piece for event in events for piece in split(event))
        while waiting and self._is_open:
            if self._offered < self._covered:
                self._offered, self._offered_crc = self._offered + 1, _crc_with(waiting.popleft(), self._offered_crc)
                if self._offered == self._covered:
                    self.check_text()
            elif self._offered > self._covered:
                await self._wait_for_missing_events()
            else:
                event, count = merge(waiting)
                await self._append(event, covered=self._covered + count, crc=_crc_with(event, self._offered_crc))

    def check_text(self) -> None:
        """Raises `RequestError` unless the stored events have exactly the text that `emit` was given."""
        if self._is_open and self._covered_crc not in (None, self._offered_crc):
            raise RequestError("internal", "detokenize", LOST_MESSAGE)

    async def end(self, result: Result) -> None:
        """Store the result and then the terminal event. If a result is stored already, the event is built from it."""
        if not self._is_open:
            return  # The result may have aged out or been purged, and must not be stored again.
        result = await self._store(result)
        while self._is_open:
            await self._append_terminal(result)

    async def end_as_stored(self, result: Result) -> None:
        """Add the terminal event of a result that was read after `catch_up`. Events that were removed stay gone.

        It tries once, because after a conflict the events may be those of another request with this id.
        """
        if self._last and self._is_open:
            await self._append_terminal(result)

    async def _append_terminal(self, result: Result) -> None:
        terminal = Error(**result.error.model_dump()) if result.error else result.as_done()
        await self._append(terminal, covered=self._covered, headers=_refusal_header(result))

    async def _wait_for_missing_events(self) -> None:
        lost_at = anyio.current_time() + _LOST_AFTER_S
        while self._is_open and self._offered > self._covered:
            if anyio.current_time() > lost_at:
                raise RequestError("internal", "detokenize", LOST_MESSAGE)
            await anyio.sleep(_LOST_AFTER_S / 40)
            await self.catch_up()

    @property
    def _is_open(self) -> bool:
        return not (self.ended or self._purged)

    async def _append(
        self, event: Event, *, covered: int, crc: int | None = None, headers: dict[str, str] | None = None
    ) -> None:
        """Only the detokenizer's events have a `crc`. The others may use the room that is kept for endings."""
        seq, sha256 = self._next_seq, None if self._next_seq else self._header.request_sha256
        data = event.model_copy(update={"id": self._header.id, "seq": seq, "request_sha256": sha256}).encode()
        if crc is not None:
            headers = {_CRC: f"{crc:x}"}
            await self._streams.out.room.take(len(data), held=self._written_bytes)
            self._written_bytes += len(data)
        try:
            headers = {_COVERED: str(covered), **self._trace_headers, **(headers or {})}
            self._last = await self._streams.out.append(self._subject, data, after=self._last, headers=headers)
        except Conflict as conflict:
            self._adopt(conflict.tail)
            self._purged = conflict.tail is None
        else:
            self._next_seq, self.ended = self._next_seq + 1, isinstance(event, Done | Error)
            self._covered, self._covered_crc = covered, crc

    def _adopt(self, tail: Stored | None) -> None:
        if tail:
            event = json.loads(tail.data)
            self._last, self._next_seq = tail.seq, event["seq"] + 1
            self._covered = int(tail.header(_COVERED) or 0)
            self._covered_crc = int(crc, 16) if (crc := tail.header(_CRC)) else None
            self.ended = event["type"] in ("done", "error")

    async def _store(self, result: Result) -> Result:
        try:
            return await self._put(result, await self._encode(result))
        except NoRoom as error:
            why = error.failure("detokenize")
        if stored := await self.stored_result():
            return stored
        if _has_text(result):
            log.warning("the result does not fit its stream, so the request ends with %s", why.code)
            return await self._store(
                result.model_copy(update={"finish_reason": "error", "error": why, "message": Message()})
            )
        log.error("%s is full, so the request ends without a result", self._streams.results.name)
        return result

    async def _encode(self, result: Result) -> bytes:
        data = result.encode()
        if len(data) > 2 * PART_BYTES - 4096 and result.message:
            subject = self._streams.parts.subject(result.tenant, result.id)
            parts = await self._streams.parts.put_parts(subject, result.message.encode())
            data = result.model_copy(update={"message": None, "message_parts": parts}).encode()
        if _has_text(result):
            await self._streams.results.room.take(len(data), held=len(data))
        return data

    async def _put(self, result: Result, data: bytes) -> Result:
        subject, after, refusal = self._results_subject, 0, _refusal_header(result)
        headers, wait_s = self._trace_headers | refusal, _REFUSAL_WAITS_S if refusal else _RESULT_WAITS_S
        while True:
            try:
                await self._streams.results.append(subject, data, after=after, headers=headers, wait_s=wait_s)
            except Conflict as conflict:
                if stored := self._own(conflict.tail):
                    return stored
                after = conflict.tail.seq if conflict.tail else 0
            else:
                ENDINGS.labels(result.error.code if result.error else result.finish_reason).inc()
                return result

    def _own(self, stored: Stored | None) -> Result | None:
        # Results outlive events, so the subject may hold one from an earlier use of the id.
        result = Result.model_validate_json(stored.data) if stored else None
        return result if result and result.result_id == self._header.run else None


def _has_text(result: Result) -> bool:
    return bool(result.message and (result.message.content or result.message.reasoning or result.message.tool_calls))


def _refusal_header(result: Result) -> dict[str, str]:
    is_refusal = result.error and result.error.code == "overloaded" and not _has_text(result)
    return {REFUSAL_HEADER: "1"} if is_refusal else {}


def _text_field(event: Event) -> str:
    return "arguments" if isinstance(event, ToolCallDelta) else "text"


def _crc_with(event: Event, crc: int) -> int:
    return zlib.crc32(getattr(event, _text_field(event), "").encode(), crc)


def split(event: Event) -> list[Event]:
    """Split an event into pieces that each fit a message. Only the first keeps the call's id, name and logprobs."""
    field = _text_field(event)
    text = getattr(event, field, "")
    if len(text) <= _MAX_EVENT_CHARS:
        return [event]
    once = {name: None for name in ("call_id", "name", "logprobs") if hasattr(event, name)}
    return [
        event.model_copy(update={field: text[at : at + _MAX_EVENT_CHARS], **(once if at else {})})
        for at in range(0, len(text), _MAX_EVENT_CHARS)
    ]


def merge(pieces: Iterable[Event]) -> tuple[Event, int]:
    """Join as many leading pieces as fit one event. Returns it, and the number of pieces."""
    rest = iter(pieces)
    merged, count = next(rest), 1
    for piece in rest:
        if (joined := _join(merged, piece)) is None:
            break
        merged, count = joined, count + 1
    return merged, count


def _join(first: Event, second: Event) -> Event | None:
    match first, second:
        case Reasoning(), Reasoning() if len(text := first.text + second.text) <= _MAX_EVENT_CHARS:
            return Reasoning(text=text)
        case Content(), Content() if len(text := first.text + second.text) <= _MAX_EVENT_CHARS:
            logprobs = (first.logprobs or ()) + (second.logprobs or ())
            fits = len(logprobs) <= _MAX_MERGED_LOGPROBS and logprobs_bytes(logprobs) <= MAX_LOGPROBS_BYTES
            return Content(text=text, logprobs=logprobs or None) if fits else None
        case ToolCallDelta(), ToolCallDelta() if first.index == second.index:
            text = first.arguments + second.arguments
            return first.model_copy(update={"arguments": text}) if len(text) <= _MAX_EVENT_CHARS else None
    return None
