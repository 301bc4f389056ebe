"""Turns constraints into vetted grammars: in killable children, once each, and from a cache after that."""

import hashlib
import logging
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import anyio
from cachetools import LRUCache

from ...parsers.vocabulary import Vocabulary
from ...schemas.errors import ErrorCode, Failure, failure
from ...schemas.grammar import Constraint, Grammar
from ..isolation.pool import Pool, WorkerFailure

log = logging.getLogger(__name__)

_ENTRY_BYTES = 1024


@dataclass(frozen=True)
class CompileLimits:
    cpu_s: float = 5.0
    """Processor time for one constraint. Unlike the time on the clock, it does not depend on the neighbours."""
    memory_bytes: int = 2**30
    source_chars: int = 2**20
    cache_bytes: int = 64 * 2**20


class _Refused(NamedTuple):
    """A failure without the asker's field, so that it can be cached for the next one."""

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
class _Flight:
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    landed: anyio.Event = field(default_factory=anyio.Event)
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
        self._cache: LRUCache[bytes, Grammar | _Refused] = LRUCache(limits.cache_bytes, getsizeof=_size)
        self._flights: dict[bytes, _Flight] = {}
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
        await self._exits.aclose()  # The body's exception goes on as it is, not inside a group.

    async def compile(self, constraint: Constraint, *, tenant: str = "") -> Grammar | Failure:
        """Never raises for a bad constraint. Cancelling it stops the work, unless another call waits for the same."""
        if len(constraint.source) > self._limits.source_chars:
            reason = f"it is over {self._limits.source_chars} characters long"
            return _Refused("grammar_too_complex", reason).blame(constraint.param)
        whole = f"{constraint.kind} {constraint.layout} {constraint.composed} {constraint.source}"
        key = hashlib.sha256(whole.encode(errors="surrogatepass")).digest()
        if key in self._cache or key in self._flights:
            self.cache_hits += 1
        else:
            self.cache_misses += 1
            self._flights[key] = _Flight()
            self._tasks.start_soon(self._fly, key, self._flights[key], constraint, tenant)
        outcome = self._cache.get(key) or await self._wait(key)
        return outcome if isinstance(outcome, Grammar) else outcome.blame(constraint.param)

    async def _wait(self, key: bytes) -> Grammar | _Refused:
        flight = self._flights[key]
        flight.waiters += 1
        try:
            await flight.landed.wait()
            return flight.outcome
        finally:
            flight.waiters -= 1
            if not flight.waiters and self._flights.get(key) is flight:
                del self._flights[key]
                flight.scope.cancel()

    async def _fly(self, key: bytes, flight: _Flight, constraint: Constraint, tenant: str) -> None:
        try:
            with flight.scope:
                answer = await self._pool.run(dict(constraint), tenant=tenant, size=len(constraint.source))
                outcome = flight.outcome = self._outcome(answer)
                lasts = isinstance(outcome, Grammar) or outcome.code.startswith("grammar_")
                if lasts and _size(outcome) <= self._cache.maxsize:
                    self._cache[key] = outcome
        finally:
            if self._flights.get(key) is flight:
                del self._flights[key]
            flight.landed.set()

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
    texts = [outcome.source, *outcome.checked_at_end] if isinstance(outcome, Grammar) else [outcome.reason]
    return _ENTRY_BYTES + sum(map(len, texts))
