"""How a work-queue stream divides into lanes, and how a worker learns which of them hold anything."""

import logging
from collections.abc import Callable
from typing import Protocol

import anyio

from ...schemas.subjects import is_name
from .rota import Lane
from .stream import Stream

log = logging.getLogger(__name__)


class Lanes(Protocol):
    stream: Stream
    subjects: str
    """A filter that covers all of the lanes."""

    def lane_of(self, subject: str) -> Lane | None: ...

    async def survey(self) -> set[Lane]:
        """The lanes that hold anything, leased or not."""


class StageLanes:
    """A stage's part of the work stream: `work.<stage>.<rank or any>.<band>.<tenant>`."""

    def __init__(self, stream: Stream, stage: str, rank: int | None = None) -> None:
        self.stream = stream
        self.subjects = stream.link.subjects.of("work", stage, ">")
        self._ranks = {"any", str(rank)}

    def lane_of(self, subject: str) -> Lane | None:
        *_, rank, band, _tenant = subject.split(".")
        return Lane(int(band), subject) if rank in self._ranks and band.isdecimal() else None

    async def survey(self) -> set[Lane]:
        return {lane for subject in await self.stream.counts(self.subjects) if (lane := self.lane_of(subject))}


class TenantLanes:
    """A stream that publishers fill directly, on `<kind>.<tenant>.<id>`: a lane for each tenant.

    The broker lists subjects but not tenants, and each message has its own subject. So a deep stream is listed
    rarely, and in between the tenants that were heard are remembered.
    """

    _SHALLOW_MESSAGES = 2000
    _DEEP_LISTING_INTERVAL_S = 60.0

    def __init__(self, stream: Stream, kind: str, on_stray: Callable[[str], None]) -> None:
        self.stream = stream
        self.subjects = stream.link.subjects.of(kind, ">")
        self._on_stray = on_stray
        self._known: set[Lane] = set()
        self._listed_at = -self._DEEP_LISTING_INTERVAL_S
        self._listed_at_reconnects = -1
        self._has_strays = False
        self._strays_sought_to = 0

    def lane_of(self, subject: str) -> Lane | None:
        prefix, kind, tenant, *_ = subject.split(".")
        if not is_name(tenant):
            self._has_strays = True
            return None
        lane = Lane(0, f"{prefix}.{kind}.{tenant}.>")
        self._known.add(lane)
        return lane

    async def survey(self) -> set[Lane]:
        depth = (await self.stream.info())["state"]["messages"]
        now, reconnects = anyio.current_time(), self.stream.link.reconnects
        overdue = now - self._listed_at > self._DEEP_LISTING_INTERVAL_S or reconnects != self._listed_at_reconnects
        if depth <= self._SHALLOW_MESSAGES or overdue:
            self._listed_at, self._listed_at_reconnects = now, reconnects
            self._known = set()
            for subject in await self.stream.counts(self.subjects) if depth else ():
                self.lane_of(subject)
        if self._has_strays:
            await self._drop_some_strays()
        return set(self._known)

    async def _drop_some_strays(self) -> None:
        # An illegal tenant may be a wildcard, which no filter can single out, so these are found by walking.
        for _ in range(200):
            stored = await self.stream.next(self.subjects, self._strays_sought_to)
            if stored is None:
                self._has_strays = False
                return
            self._strays_sought_to = stored.seq
            if not is_name(stored.subject.split(".")[2]):
                self._on_stray(stored.subject)
                await self.stream.delete(stored.seq)
