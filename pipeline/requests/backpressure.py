"""Decides whether there is room for more work, from how full the streams are and how deep each tenant's queue is.

Invariant: this worker's own admissions are never missed. Each figure is the broker's last answer plus what was reserved
since it was asked, so an admission during a refresh may be counted twice.
"""

import logging
import math
from collections import Counter

import anyio

from ...schemas.subjects import StreamKind, work_address_of
from ..broker.layout import Streams

log = logging.getLogger(__name__)

# Work is refused well before a stream is full, because running requests still need room to end.
_REFUSE_AT = 0.8
_PAUSE_AT = 0.9
_BUSY_INTERVAL_S = 0.5
_IDLE_INTERVAL_S = 10.0
_FOR_ENDINGS: tuple[StreamKind, ...] = ("tokens", "out", "results")
_FOR_NEW_WORK: tuple[StreamKind, ...] = (*_FOR_ENDINGS, "parts", "jobs", "work", "timers")
_SMALL_RECORD_BYTES = 700


class Backpressure:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._limits: dict[StreamKind, float] = {}
        self._bytes: Counter[StreamKind] = Counter()
        self._queued: Counter[str] = Counter()
        self._new_bytes: Counter[StreamKind] = Counter()
        self._newly_queued: Counter[str] = Counter()
        self._consulted = anyio.Event()
        self._warned = False

    def has_room_for(self, job_bytes: int) -> bool:
        fits = self._bytes["jobs"] + job_bytes < _REFUSE_AT * self._limits["jobs"]
        return fits and not self._fuller_than(_REFUSE_AT, _FOR_NEW_WORK)

    def has_room_for_endings(self) -> bool:
        """Without this room not even a refusal can be written, so workers leave requests in their queues."""
        return not self._fuller_than(_PAUSE_AT, _FOR_ENDINGS)

    def queued(self, tenant: str) -> int:
        return self._queued[tenant]

    def reserve(self, tenant: str, job_bytes: int) -> None:
        added: dict[StreamKind, int] = {"jobs": job_bytes, "work": _SMALL_RECORD_BYTES, "timers": _SMALL_RECORD_BYTES}
        self._bytes.update(added)
        self._new_bytes.update(added)
        self._queued[tenant] += 1
        self._newly_queued[tenant] += 1

    async def refresh(self) -> None:
        self._new_bytes, self._newly_queued = Counter(), Counter()
        use = await self._streams.use()
        depths = await self._streams.work.counts(self._streams.work.subject(">"))
        self._limits = {kind: each.max_bytes if each.max_bytes > 0 else math.inf for kind, each in use.items()}
        self._bytes = self._new_bytes + Counter({kind: each.bytes for kind, each in use.items()})
        self._queued = self._newly_queued.copy()
        for subject, count in depths.items():
            # A request with a detokenize item also has a decode item, and must count once.
            if (address := work_address_of(subject)) and address.stage != "detokenize":
                self._queued[address.tenant] += count

    async def refresh_forever(self) -> None:
        while True:
            await anyio.sleep(_BUSY_INTERVAL_S)
            full = self._fuller_than(_REFUSE_AT, _FOR_NEW_WORK)
            if full and not self._warned:
                log.warning("nearly full, so new work is refused: %s; raise --storage-size with `headrace init`", full)
            self._warned, self._consulted = bool(full), anyio.Event()
            with anyio.move_on_after(0 if full or self._queued else _IDLE_INTERVAL_S):
                await self._consulted.wait()
            await self.refresh()

    def _fuller_than(self, share: float, kinds: tuple[StreamKind, ...]) -> list[StreamKind]:
        self._consulted.set()
        return [kind for kind in kinds if self._bytes[kind] >= share * self._limits[kind]]
