"""Stores one request's tokens. One write is in flight, and what the engine makes meanwhile rides in the next."""

import time
from collections.abc import Callable
from typing import Literal

from ....schemas.errors import Failure
from ....schemas.events import ReasoningEnd
from ....schemas.tokens import End, LogRecord, ReasoningEnded, TokenLogprobs, Tokens, parse_record
from ....schemas.work import RequestHeader
from ....stages.decode.engine import Update
from ...broker.stream import Conflict, Stream
from ...broker.wakeup import Wakeup
from ...observability.metrics import BETWEEN_TOKENS, GENERATED_TOKENS

# With twenty alternatives a token, a record of this many stays far below the broker's message limit.
_TOKENS_WITH_LOGPROBS = 128
_TOKENS = 8192
_UNSTREAMED_INTERVAL_S = 1.0


class TokenWriter:
    """Every method that writes raises `Conflict` once the request is no longer ours."""

    def __init__(
        self, log: Stream, ticket: RequestHeader, owner: str, last: int, interval_s: Callable[[], float]
    ) -> None:
        self._log, self._ticket, self._owner, self._last = log, ticket, owner, last
        self._subject = log.connection.subjects.stored("tokens", ticket.tenant, ticket.id)
        self._interval_s = interval_s if ticket.stream else lambda: _UNSTREAMED_INTERVAL_S
        self._ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._transitions: list[ReasoningEnd] = []
        self._news = Wakeup()
        self._wants_any_token = False
        self._written_at = 0.0
        self._reason: Literal["stop", "length", "error"] | None = None
        self._failure: Failure | None = None
        self.cached_tokens = 0
        self.written = 0
        self.announced = 0
        """How many of the request's transitions the log has, from any owner."""
        self.interrupted = False

    @property
    def finished(self) -> bool:
        return self._reason is not None

    def take(self, update: Update) -> None:
        self._ids += update.tokens
        self._logprobs += update.logprobs or ()
        self._transitions += update.transitions
        self.cached_tokens = update.cached_tokens
        self._failure = update.failure
        self._reason = "error" if update.failure else update.finish
        if self._wants_any_token or self.finished:
            self._news.ring()

    def interrupt(self) -> None:
        self.interrupted = True
        self._news.ring()

    async def wait(self, patience_s: float) -> bool:
        """Until there is something to write and it is time to, or a reason to stop. False after a quiet spell."""
        # All writers keep one beat, so that every process after us wakes once for all of them.
        interval_s = self._interval_s()
        await self._sleep((self._written_at // interval_s + 1) * interval_s - time.monotonic(), any_token=False)
        if not self._ids:
            await self._sleep(patience_s, any_token=True)
        return bool(self._ids) or self.finished or self.interrupted

    async def flush(self) -> bool:
        """Write the waiting tokens, and the end if that has come. Says whether it had."""
        # What comes during these writes waits for the next, so that no record stands before its cause.
        tokens, transitions, reason = len(self._ids), self._transitions[self.announced :], self._reason
        while tokens:
            tokens -= await self._write_tokens(min(tokens, _TOKENS_WITH_LOGPROBS if self._logprobs else _TOKENS))
        for each in transitions:
            said = {"reasoning_tokens": each.reasoning_tokens, "cause": each.cause}
            await self.append(ReasoningEnded(run=self._ticket.run, owner=self._owner, **said))
            self.announced += 1
        if reason:
            await self.append(End(run=self._ticket.run, reason=reason, failure=self._failure, decoded=True))
        return reason is not None

    async def append(self, record: LogRecord) -> None:
        self._last = await self._log.append(self._subject, record.encode(), after=self._last)

    async def check_ownership(self) -> None:
        tail = await self._log.last(self._subject)
        if tail is None or tail.seq != self._last:
            raise Conflict(tail)

    async def _write_tokens(self, count: int) -> int:
        ids, logprobs = self._ids[:count], self._logprobs[:count]
        del self._ids[:count], self._logprobs[:count]
        record = Tokens(
            run=self._ticket.run,
            owner=self._owner,
            ids=tuple(ids),
            logprobs=tuple(logprobs) or None,
            cached_tokens=None if self.written else self.cached_tokens,
        )
        now = time.monotonic()
        if self.written:
            BETWEEN_TOKENS.observe((now - self._written_at) / len(ids))
        self._written_at = now
        await self.append(record)
        self.written += len(ids)
        GENERATED_TOKENS.inc(len(ids))
        return count

    async def _sleep(self, seconds: float, *, any_token: bool) -> None:
        if seconds > 0 and not (self.finished or self.interrupted):
            self._wants_any_token = any_token
            await self._news.wait(seconds)


def has_ended(conflict: Conflict) -> bool:
    """Whether the request is over, as opposed to in other hands."""
    return conflict.tail is None or isinstance(parse_record(conflict.tail.data), End)
