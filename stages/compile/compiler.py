"""Compiles constraints in child processes that can be killed, and caches the outcomes.

Calls for equal constraints share one `_Pending`. It stays in `_pending` until its compile ends or its last waiter is
cancelled, and is removed only if it is still the entry there, because a later call may have started a new one.
"""

import hashlib
import logging
import math
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import anyio
from cachetools import TLRUCache

from ...parsers.vocabulary import Vocabulary
from ...schemas.errors import ErrorCode, Failure, failure
from ...schemas.grammar import Constraint, Grammar
from ..isolation.pool import Pool, WorkerFailure

log = logging.getLogger(__name__)

_ENTRY_BYTES = 1024


@dataclass(frozen=True)
class CompileLimits:
    cpu_s: float = 5.0
    """Processor time for one constraint. Unlike wall-clock time, it does not depend on the machine's load."""
    memory_bytes: int = 2**30
    source_chars: int = 2**20
    cache_bytes: int = 64 * 2**20
    refusal_s: float = 60.0
    """How long `grammar_too_complex` stays cached. A busy host inflates even processor time, so it may not recur."""


class _Refused(NamedTuple):
    """A failure that does not yet name the request's field, so that it can be cached and used for another request."""

    code: ErrorCode
    reason: str
    param: str | None = None
    tool: str | None = None

    def blame(self, param: str) -> Failure:
        param = self.param or param
        subject = f"`{param}`, of the tool `{self.tool}`," if self.tool else f"`{param}`"
        verdict = {"grammar_invalid": "is not valid", "grammar_too_complex": "is too complex"}
        message = f"{subject} {verdict.get(self.code, 'was not compiled')}: {self.reason}."
        return failure(self.code, "compile", message, param)


_CRASHED = _Refused("internal", "the compiler stopped unexpectedly. Send the request again")


@dataclass
class _Pending:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)
    waiters: int = 0
    outcome: Grammar | _Refused = _CRASHED


class Compiler:
    """An async context manager, ready once entered."""

    def __init__(self, vocabulary: Vocabulary, limits: CompileLimits = CompileLimits()) -> None:
        self._limits = limits
        table = {
            "pieces": [piece.decode("latin-1") for piece in vocabulary.pieces],
            "added": dict(vocabulary.added),
            "control": sorted(vocabulary.control),
            "end_tokens": sorted(vocabulary.end_tokens),
        }
        self._pool = Pool(f"{__package__}.compile_child", table, cpu_s=limits.cpu_s, memory_bytes=limits.memory_bytes)
        self._cache: TLRUCache[bytes, Grammar | _Refused] = TLRUCache(limits.cache_bytes, self._expiry, getsizeof=_size)
        self._pending: dict[bytes, _Pending] = {}
        self._exits = AsyncExitStack()
        self.cache_hits = 0
        """Calls answered from the cache, or by joining an identical one in flight."""
        self.cache_misses = 0

    async def __aenter__(self) -> Self:
        await self._pool.start()
        self._exits.push_async_callback(self._pool.stop)
        self._tasks = await self._exits.enter_async_context(anyio.create_task_group())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tasks.cancel_scope.cancel()
        await self._exits.aclose()  # The body's exception is not passed in, or it would be wrapped in a group.

    async def compile(self, constraint: Constraint, *, tenant: str = "") -> Grammar | Failure:
        """Never raises for a bad constraint. Cancelling the call stops the compile, unless another call needs it."""
        if len(constraint.source) > self._limits.source_chars:
            reason = f"it is over {self._limits.source_chars} characters long"
            return _Refused("grammar_too_complex", reason).blame(constraint.param)
        whole = f"{constraint.kind} {constraint.layout} {constraint.composed} {constraint.closable} {constraint.source}"
        key = hashlib.sha256(whole.encode(errors="surrogatepass")).digest()
        if (cached := self._cache.get(key)) or key in self._pending:
            self.cache_hits += 1
        else:
            self.cache_misses += 1
            self._pending[key] = _Pending()
            self._tasks.start_soon(self._compile_once, key, self._pending[key], constraint, tenant)
        outcome = cached or await self._wait(key)
        return outcome if isinstance(outcome, Grammar) else outcome.blame(constraint.param)

    async def _wait(self, key: bytes) -> Grammar | _Refused:
        pending = self._pending[key]
        pending.waiters += 1
        try:
            await pending.done.wait()
            return pending.outcome
        finally:
            pending.waiters -= 1
            if not pending.waiters and self._pending.get(key) is pending:
                del self._pending[key]
                pending.scope.cancel()

    async def _compile_once(self, key: bytes, pending: _Pending, constraint: Constraint, tenant: str) -> None:
        try:
            with pending.scope:
                answer = await self._pool.run(dict(constraint), tenant=tenant, size=len(constraint.source))
                outcome = pending.outcome = self._outcome(answer)
                is_cacheable = isinstance(outcome, Grammar) or outcome.code.startswith("grammar_")
                if is_cacheable and _size(outcome) <= self._cache.maxsize:
                    self._cache[key] = outcome
        except Exception:
            log.exception("a compile failed")  # Its waiters get `_CRASHED`.
        finally:
            if self._pending.get(key) is pending:
                del self._pending[key]
            pending.done.set()

    def _expiry(self, _key: bytes, outcome: Grammar | _Refused, now: float) -> float:
        expires = isinstance(outcome, _Refused) and outcome.code == "grammar_too_complex"
        return now + self._limits.refusal_s if expires else math.inf

    def _outcome(self, answer: Any) -> Grammar | _Refused:
        match answer:
            case WorkerFailure.CPU:
                return _Refused("grammar_too_complex", f"compiling it takes over {self._limits.cpu_s:g} seconds")
            case WorkerFailure.MEMORY:
                megabytes = self._limits.memory_bytes >> 20
                return _Refused("grammar_too_complex", f"compiling it takes over {megabytes} MiB of memory")
            case WorkerFailure.STACK:
                reason = "the grammar engine crashes on it. Shorten long chains of rules or of optional properties"
                return _Refused("grammar_too_complex", reason)
            case WorkerFailure.BUSY:
                return _Refused("overloaded", "it is slow to compile, and the compiler is busy. Try later")
            case WorkerFailure.CRASHED:
                return _CRASHED
        if "grammar" in answer:
            return Grammar.model_validate(answer["grammar"])
        if detail := answer.pop("detail"):
            log.log(logging.ERROR if answer["code"] == "internal" else logging.INFO, "the compiler said: %r", detail)
        return _Refused(**answer)


def _size(outcome: Grammar | _Refused) -> int:
    texts = (
        [outcome.source, outcome.outline or "", *outcome.checked_at_end]
        if isinstance(outcome, Grammar)
        else [outcome.reason]
    )
    return _ENTRY_BYTES + sum(map(len, texts))
