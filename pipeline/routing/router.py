"""Chooses a request's decode worker, by weighing the prefix that each has against its load.

Invariant: the choice is only a preference. All that the router knows may be stale, and it starts knowing nothing.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .prefixes import BLOCK_TOKENS

# One more request on a worker is worth this many prompt tokens that need not be computed.
_TOKENS_PER_REQUEST = 16
# A worker that has missed a heartbeat gets no more requests, though it still counts as alive for a while.
_FRESH_S = 1.5
_FORGOTTEN_S = 60.0
_MAX_PREFIXES = 200_000


@dataclass(slots=True)
class _Load:
    held: int
    room: int
    heard_at: float


@dataclass(slots=True)
class _Prefix:
    workers: tuple[str, ...] = ()
    requests: int = 0
    """For how many requests this was the longest prefix that a worker had."""


class Router:
    def __init__(self, max_prefixes: int = _MAX_PREFIXES) -> None:
        self._loads: dict[str, _Load] = {}
        self._prefixes: OrderedDict[int, _Prefix] = OrderedDict()
        self._max_prefixes = max_prefixes

    @property
    def has_a_choice(self) -> bool:
        return len(self._loads) > 1

    def note_load(self, worker: str, held: int, room: int, now: float) -> None:
        if worker not in self._loads:
            self._loads = {name: load for name, load in self._loads.items() if now - load.heard_at < _FORGOTTEN_S}
        self._loads[worker] = _Load(held, room, now)

    def note_prefixes(self, worker: str, hashes: Iterable[int]) -> None:
        for each in hashes:
            prefix = self._prefixes.setdefault(each, _Prefix())
            self._prefixes.move_to_end(each)
            if worker not in prefix.workers:
                prefix.workers = (*filter(self._loads.__contains__, prefix.workers), worker)
        while len(self._prefixes) > self._max_prefixes:
            self._prefixes.popitem(last=False)

    def choose(self, hashes: Sequence[int], now: float) -> str | None:
        """The worker for a prompt with these `hashes_to_look_up`, or None if any will do."""
        loads = {name: load for name, load in self._loads.items() if load.room > 0 and now - load.heard_at < _FRESH_S}
        matches: dict[str, tuple[int, _Prefix]] = {}
        for blocks in range(len(hashes), 0, -1):
            if prefix := self._prefixes.get(hashes[blocks - 1]):
                matches |= {name: (blocks, prefix) for name in prefix.workers if name in loads and name not in matches}
        if not matches:
            return None
        next(iter(matches.values()))[1].requests += 1
        everyones = min(blocks for blocks, _ in matches.values()) if len(matches) == len(loads) else 0

        def saved_tokens(name: str) -> float:
            # A conversation's prefix serves one request. One that many ask for is soon worth computing on every worker.
            blocks, prefix = matches.get(name, (0, _Prefix()))
            return (blocks - everyones) * BLOCK_TOKENS / max(prefix.requests, 1) ** 2

        best = max(
            loads, key=lambda name: (saved_tokens(name) - _TOKENS_PER_REQUEST * loads[name].held, name in matches)
        )
        if not saved_tokens(best):
            return None
        loads[best].held += 1
        loads[best].room -= 1
        return best
