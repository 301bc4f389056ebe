"""Appends one claim's records to the request log.

Invariant: one append is in flight at a time, and tokens that arrive meanwhile go in the next. A `reasoning_end` or an
`end` record is never stored before the tokens that caused it.
"""

import time
from array import array
from collections.abc import Callable
from typing import Literal

from ....schemas.errors import Failure
from ....schemas.events import ReasoningEnd
from ....schemas.tokens import Closing, End, LogRecord, ReasoningEnded, TokenLogprobs, Tokens
from ....schemas.work import RequestHeader
from ....stages.decode.engine import Update
from ...broker.wakeup import Wakeup
from ...observability.metrics import BETWEEN_TOKENS, GENERATED_TOKENS
from ...requests.log import RequestLog
from ...requests.state import RequestState

# With twenty alternatives a token, a record of this many stays far below the broker's message limit.
_MAX_WITH_LOGPROBS = 128
_MAX_TOKENS = 8192
_UNSTREAMED_INTERVAL_S = 1.0
_TURNS, _TURN_S = 4, 0.05


class Fenced(Exception):
    """Someone else has appended to the log, or it is gone, so this worker may write no more."""


class TokenWriter:
    def __init__(
        self, log: RequestLog, header: RequestHeader, state: RequestState, owner: str, interval_s: Callable[[], float]
    ) -> None:
        self._log, self._header, self._state, self._owner = log, header, state, owner
        self._subject = log.subject(header)
        self._interval_s = interval_s if header.stream else lambda: _UNSTREAMED_INTERVAL_S
        self._ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._chances: list[float] = []
        self._closings: list[Closing] = []
        self._transitions: list[ReasoningEnd] = []
        self._wakeup = Wakeup()
        self._wants_any_token = self.interrupted = False
        self._written_at, self._turn = 0.0, hash(owner) % _TURNS
        self._reason: Literal["stop", "length", "error"] | None = None
        self._failure: Failure | None = None
        self.cached_tokens = self.written = 0
        self._logged_cached_tokens: int | None = None
        self.output = array("I")
        """All that the engine has produced under this claim."""

    @property
    def finished(self) -> bool:
        return self._reason is not None

    def take(self, update: Update) -> None:
        self._ids += update.tokens
        self.output.extend(update.tokens)
        self.cached_tokens = update.cached_tokens
        if update.logprobs or update.chances or update.closings or update.transitions:
            self._logprobs += update.logprobs or ()
            self._chances += update.chances
            self._closings += update.closings
            self._transitions += update.transitions
        if update.finish or update.failure:
            self._reason, self._failure = "error" if update.failure else update.finish, update.failure
        if self._wants_any_token or self._reason:
            self._wakeup.notify()

    def interrupt(self) -> None:
        self.interrupted = True
        self._wakeup.notify()

    async def wait(self, timeout_s: float) -> bool:
        """Wait until a flush is due or the writer must stop. Returns False if no token came within the timeout."""
        # Writers flush at the same moments, so each process downstream wakes once for many of them. In the longer
        # intervals they take turns, because the last of a large burst would wait long and unevenly.
        interval_s = self._interval_s()
        offset_s = self._turn * _TURN_S if interval_s >= _TURNS * _TURN_S else 0.0
        due_at = ((self._written_at - offset_s) // interval_s + 1) * interval_s + offset_s
        await self._sleep(due_at - time.monotonic(), any_token=False)
        if not self._ids:
            await self._sleep(timeout_s, any_token=True)
        return bool(self._ids) or self.finished or self.interrupted

    async def flush(self) -> bool:
        """Write the waiting tokens, and the `end` record if the engine has finished. Returns whether it had."""
        # The engine reports a resumed request's transitions again, and the log already has the first of them.
        tokens, transitions, reason = len(self._ids), self._transitions[self._state.reasoning_ends :], self._reason
        while tokens:
            tokens -= await self._write_tokens(min(tokens, _MAX_WITH_LOGPROBS if self._logprobs else _MAX_TOKENS))
        for each in transitions:
            fields = {"reasoning_tokens": each.reasoning_tokens, "cause": each.cause}
            await self.append(ReasoningEnded(run=self._header.run, owner=self._owner, **fields))
        if reason:
            await self.append(End(run=self._header.run, reason=reason, failure=self._failure, decoded=True))
        return reason is not None

    async def append(self, record: LogRecord) -> None:
        if not await self._log.append(self._subject, self._state, record):
            raise Fenced

    async def check_ownership(self) -> None:
        await self._log.refresh(self._subject, self._state)
        if self._state.writer == "fenced":
            raise Fenced

    async def _write_tokens(self, count: int) -> int:
        ids, logprobs, chances = self._ids[:count], self._logprobs[:count], self._chances[:count]
        del self._ids[:count], self._logprobs[:count], self._chances[:count]
        closings, self._closings = self._closings, []
        # Forced text can be logged before the prompt has been looked up in the cache, so the count may come later.
        cached_tokens = None if self.cached_tokens == self._logged_cached_tokens else self.cached_tokens
        self._logged_cached_tokens = self.cached_tokens
        record = Tokens(
            run=self._header.run,
            owner=self._owner,
            ids=tuple(ids),
            logprobs=tuple(logprobs) or None,
            chances=tuple(chances) or None,
            closings=tuple(closings) or None,
            cached_tokens=cached_tokens,
            at=None if self.written else time.time(),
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
            await self._wakeup.wait(seconds)
