"""How full the streams are and how deep each tenant's queue is, as last seen."""

from collections import Counter

import anyio

from ..schemas.subjects import StreamKind
from .broker.layout import Streams

# Work is refused well before a stream is full, because what is running still needs room to end.
_REFUSE_AT = 0.8
_PAUSE_AT = 0.9
_BUSY_INTERVAL_S = 0.5
_IDLE_INTERVAL_S = 10.0
_FOR_ENDINGS: tuple[StreamKind, ...] = ("tokens", "out", "results")
_FOR_NEW_WORK: tuple[StreamKind, ...] = (*_FOR_ENDINGS, "parts", "jobs", "work", "timers")


class Pressure:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._fill: dict[StreamKind, float] = {}
        self._queued: Counter[str] = Counter()
        self._admitted_since: Counter[str] = Counter()
        self._asked = anyio.Event()

    def refuses_work(self) -> bool:
        return self._fullest(_FOR_NEW_WORK) >= _REFUSE_AT

    def has_room_for_endings(self) -> bool:
        """Without it, even a refusal cannot be written, and requests are left in their queues."""
        return self._fullest(_FOR_ENDINGS) < _PAUSE_AT

    def queued(self, tenant: str) -> int:
        return self._queued[tenant]

    def count_in(self, tenant: str) -> None:
        self._queued[tenant] += 1
        self._admitted_since[tenant] += 1

    async def refresh(self) -> None:
        self._fill = {kind: use.bytes / use.max_bytes for kind, use in (await self._streams.use()).items()}
        queued = self._admitted_since = Counter[str]()
        for subject, count in (await self._streams.work.counts(self._streams.link.subjects.of("work.>"))).items():
            *_, stage, _, _, tenant = subject.split(".")
            if stage != "detokenize":
                queued[tenant] += count
        self._queued, self._admitted_since = queued, Counter()

    async def refresh_for_ever(self) -> None:
        while True:
            await anyio.sleep(_BUSY_INTERVAL_S)
            under_pressure = self._queued or max(self._fill.values()) >= _REFUSE_AT
            with anyio.move_on_after(0 if under_pressure else _IDLE_INTERVAL_S):
                await self._asked.wait()
            self._asked = anyio.Event()
            await self.refresh()

    def _fullest(self, kinds: tuple[StreamKind, ...]) -> float:
        self._asked.set()
        return max(self._fill[kind] for kind in kinds)
