"""Deletes the logs of ended requests, and under pressure whatever else `rules.py` allows.

Every admission and detokenize stage has a cleaner, and they announce themselves to each other. The one with the lowest
name works. Two at once would only repeat each other's deletes, so nothing stronger elects it.
"""

import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from ...schemas.subjects import StreamKind
from ..broker.background import keep_running
from ..broker.connection import ApiError, Msg, Unavailable
from ..broker.consumers import delete_abandoned
from ..broker.layout import Streams
from ..observability.metrics import EVICTED
from . import rules
from .early_cancels import EarlyCancels
from .sweep import Sweep

log = logging.getLogger(__name__)

# Without pressure, nothing is deleted sooner than this after it was stored, so that a slow reader still finds it.
_GRACE_S = 10.0
_LOGS_GO_AT_ONCE_ABOVE = 0.3
_EVENTS_GO_BETWEEN = (0.7, 0.6)
_REFUSALS_GO_BETWEEN = (0.85, 0.84)
_BUSY_INTERVAL_S = 0.2
_IDLE_INTERVAL_S = 1.0
_ANNOUNCE_INTERVAL_S = 1.0
_PEER_SILENT_S = 3.5
_MIGRATION_INTERVAL_S = 5.0
_ABANDONED_S = 600.0
_LOG_INTERVAL_S = 60.0
_LOSSES = {
    "events": "removed the events of %d ended requests to make room; their results are kept",
    "refusal": "removed the results of %d refused requests to make room",
    "early_cancel": "removed %d cancels whose requests have not come",
}


class Cleaner:
    def __init__(self, streams: Streams, name: str) -> None:
        self._streams, self._name = streams, name
        self._peers: dict[str, tuple[float, str]] = {}
        """By name: when each was last heard, and its --when-full."""

    async def serve(self, until_safe: Callable[[], Awaitable[None]]) -> None:
        """No message is deleted before `until_safe` has returned."""
        connection = self._streams.connection
        subject = connection.subjects.discovery("cleaner")
        async with connection.listen(subject, self._on_peer), anyio.create_task_group() as tasks:
            tasks.start_soon(keep_running, partial(self._work_forever, until_safe), "cleaning the streams")
            tasks.start_soon(keep_running, self._delete_consumers_forever, "deleting abandoned consumers")
            while True:
                await connection.publish(subject, f"{self._name} {self._streams.when_full}".encode())
                await anyio.sleep(_ANNOUNCE_INTERVAL_S)

    async def _work_forever(self, until_safe: Callable[[], Awaitable[None]]) -> None:
        await until_safe()
        while True:
            await anyio.sleep(1.25 * _ANNOUNCE_INTERVAL_S)  # Long enough to hear every peer.
            if (drops_events := self._role()) is not None:
                cleaning = Cleaning(self._streams, drops_events)
                while self._role() == drops_events:  # noqa: ASYNC110
                    await anyio.sleep(await cleaning.step())

    async def _delete_consumers_forever(self) -> None:
        while True:
            await anyio.sleep(_PEER_SILENT_S)
            if self._role() is None:
                continue
            try:
                for queue in (self._streams.requests, self._streams.cancels, self._streams.work):
                    await delete_abandoned(queue, _ABANDONED_S)
            except (ApiError, Unavailable) as error:
                log.info("idle consumers are looked for again later, because the broker says: %s", error)
            await anyio.sleep(_ABANDONED_S)

    def _role(self) -> bool | None:
        """None if another cleaner works. Otherwise whether to drop events, which takes every stage's consent."""
        now = anyio.current_time()
        self._peers = {name: peer for name, peer in self._peers.items() if now - peer[0] < _PEER_SILENT_S}
        if any(name < self._name for name in self._peers):
            return None
        return "refuse" not in (self._streams.when_full, *(when_full for _, when_full in self._peers.values()))

    def _on_peer(self, message: Msg) -> None:
        name, _, when_full = message.data.decode(errors="replace").partition(" ")
        self._peers[name] = anyio.current_time(), when_full


class Cleaning:
    """One cleaner's progress through the streams. It is all in memory: a successor starts at the oldest message."""

    def __init__(self, streams: Streams, drops_events: bool) -> None:
        self._streams, self._drops_events = streams, drops_events
        self._early_cancels = EarlyCancels()
        self._sweeps: dict[StreamKind, Sweep] = {
            "tokens": Sweep(streams.tokens, rules.for_logs(streams, self._early_cancels)),
            "out": Sweep(streams.out, rules.for_events(streams, only_refusals=not drops_events)),
            "results": Sweep(streams.results, rules.for_refusals(streams)),
        }
        self._under_pressure: set[StreamKind] = set()
        self._coming_limits: dict[StreamKind, int] = {}
        self._migrate_at = self._log_at = -math.inf
        self._unlogged: Counter[str] = Counter()

    async def step(self) -> float:
        """Do a batch of work, and say how long to wait before the next."""
        await self._migrate()
        infos = {kind: await self._streams.by_kind[kind].info() for kind in self._sweeps}
        limits = {kind: self._limit(kind, info) for kind, info in infos.items()}
        full = {kind: info["state"]["bytes"] / limits[kind] for kind, info in infos.items()}
        levels: dict[StreamKind, tuple[float, float]] = {
            "out": _EVENTS_GO_BETWEEN if self._drops_events else _REFUSALS_GO_BETWEEN,
            "results": _REFUSALS_GO_BETWEEN,
        }
        self._under_pressure = {
            kind for kind, (high, low) in levels.items() if full[kind] > (low if kind in self._under_pressure else high)
        }
        is_urgent = bool(self._under_pressure) or full["tokens"] > _LOGS_GO_AT_ONCE_ABOVE

        await self._sweep("tokens", infos, 0 if is_urgent else _GRACE_S, math.inf)
        cancels = await self._early_cancels.delete_excess(self._streams, limits["tokens"])
        self._report("early_cancel", cancels)
        for kind in self._under_pressure:
            count = await self._sweep(kind, infos, 0, (full[kind] - levels[kind][1]) * limits[kind])
            self._report("events" if kind == "out" else "refusal", count)
        if cancels or any(self._sweeps[kind].is_behind for kind in ("tokens", *self._under_pressure)):
            return 0 if full["tokens"] > _LOGS_GO_AT_ONCE_ABOVE or max(full["out"], full["results"]) > 0.7 else 0.1
        return _BUSY_INTERVAL_S if is_urgent or full["out"] > 0.5 else _IDLE_INTERVAL_S

    async def _sweep(self, kind: StreamKind, infos: dict[StreamKind, Any], min_age_s: float, max_bytes: float) -> int:
        last_seq = infos[kind]["state"]["last_seq"]
        return len(await self._sweeps[kind].delete_some(last_seq=last_seq, min_age_s=min_age_s, max_bytes=max_bytes))

    def _limit(self, kind: StreamKind, info: dict[str, Any]) -> float:
        limit: int = info["config"]["max_bytes"]
        if kind == "out" and self._drops_events:
            limit = self._coming_limits.get(kind, limit)
        return limit if limit > 0 else math.inf

    async def _migrate(self) -> None:
        if anyio.current_time() >= self._migrate_at:
            try:
                self._coming_limits = await self._streams.migrate()
            except ApiError as error:
                log.warning("the streams keep release 1's shares of the storage, because the broker says: %s", error)
                self._coming_limits = {}
            self._migrate_at = anyio.current_time() + (_MIGRATION_INTERVAL_S if self._coming_limits else 60)

    def _report(self, what: str, count: int) -> None:
        EVICTED.labels(what).inc(count)
        self._unlogged += {what: count}
        if self._unlogged and anyio.current_time() >= self._log_at:
            for each, total in self._unlogged.items():
                log.warning(_LOSSES[each], total)
            self._unlogged, self._log_at = Counter(), anyio.current_time() + _LOG_INTERVAL_S
