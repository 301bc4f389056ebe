"""How a work-queue stream divides into lanes, and how a worker learns which of them hold anything."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import anyio

from ...schemas.errors import SetupError
from ...schemas.subjects import is_name
from .connection import connect
from .fair_scheduler import Lane
from .stream import Stored, Stream

log = logging.getLogger(__name__)


class Lanes(Protocol):
    stream: Stream
    subjects: str
    """A filter that covers all of the lanes."""

    def hear(self, subject: str, seq: int) -> Lane | None:
        """A message was announced. Gives its lane, if that is one of ours."""

    async def survey(self) -> set[Lane]:
        """The lanes that hold anything, leased or not."""

    async def left_in(self, lane: Lane) -> Stored | None:
        """A message that the lane holds although its consumer has none to offer."""


class StageLanes:
    """A stage's part of the work stream: `work.<stage>.<rank or any>.<band>.<tenant>`."""

    def __init__(self, stream: Stream, stage: str, rank: int | None = None) -> None:
        self.stream = stream
        self.subjects = stream.connection.subjects.of("work", stage, ">")
        self._ranks = {"any", str(rank)}

    def hear(self, subject: str, seq: int) -> Lane | None:
        return self._lane_of(subject)

    async def left_in(self, lane: Lane) -> Stored | None:
        return await self.stream.next(lane.subject)

    def _lane_of(self, subject: str) -> Lane | None:
        *_, rank, band, _tenant = subject.split(".")
        return Lane(int(band), subject) if rank in self._ranks and band.isdecimal() else None

    async def survey(self) -> set[Lane]:
        return {lane for subject in await self.stream.counts(self.subjects) if (lane := self._lane_of(subject))}


class TenantLanes:
    """A stream that publishers fill directly, on `<kind>.<tenant>.<id>`: a lane for each tenant.

    The broker lists subjects but not tenants, and each message has its own subject, so listing a deep stream takes it
    seconds. That is done only when an announcement was missed; otherwise the tenants that were heard are remembered.
    """

    _SHALLOW_MESSAGES = 2000
    _DEEP_LISTING_INTERVAL_S = 60.0
    _DEEP_LISTING_LIMIT_S = 600
    _REMEMBERED_S = 10.0

    def __init__(self, stream: Stream, kind: str, on_stray: Callable[[str], None]) -> None:
        self.stream = stream
        self.subjects = stream.connection.subjects.of(kind, ">")
        self._on_stray = on_stray
        self._seen_at: dict[Lane, float] = {}
        self._is_deep = False
        self._listed_at = -self._DEEP_LISTING_INTERVAL_S
        self._listed_at_reconnects = -1
        self._heard_to = 0
        self._surveyed_to = 0
        self._missed_some = False
        self._has_strays = False
        self._strays_sought_to = 0

    def hear(self, subject: str, seq: int) -> Lane | None:
        self._missed_some |= seq > self._heard_to + 1
        self._heard_to = max(self._heard_to, seq)
        return self._note(subject)

    async def survey(self) -> set[Lane]:
        # What the previous survey saw has had time to be announced.
        self._missed_some |= self._heard_to < self._surveyed_to
        state = (await self.stream.info())["state"]
        self._is_deep, self._surveyed_to = state["messages"] > self._SHALLOW_MESSAGES, state["last_seq"]
        now, reconnects = anyio.current_time(), self.stream.connection.reconnects
        overdue = self._missed_some and now - self._listed_at > self._DEEP_LISTING_INTERVAL_S
        if not self._is_deep or overdue or reconnects != self._listed_at_reconnects:
            self._listed_at_reconnects, self._missed_some = reconnects, False
            self._listed_at = now if self._is_deep else self._listed_at
            self._seen_at, self._heard_to = {}, max(self._heard_to, self._surveyed_to)
            for subject in await self._list() if state["messages"] else ():
                self._note(subject)
        elif oldest := await self.stream.next(self.subjects, state["first_seq"] - 1):
            self._note(oldest.subject)
        if self._has_strays:
            await self._drop_some_strays()
        return set(self._seen_at)

    async def left_in(self, lane: Lane) -> Stored | None:
        if not self._is_deep:
            return await self.stream.next(lane.subject)
        # Looking would walk the whole stream. Forget the tenant; what it may have left is found once it is the oldest.
        oldest = await self.stream.next(self.subjects)
        if oldest and self._note(oldest.subject) == lane:
            return oldest
        if anyio.current_time() - self._seen_at.get(lane, 0) > self._REMEMBERED_S:
            self._seen_at.pop(lane, None)
        return None

    async def _list(self) -> dict[str, int]:
        if not self._is_deep:
            return await self.stream.counts(self.subjects)
        # On a connection of its own: the broker reads nothing else from it meanwhile, not even a ping.
        connection, limit_s = self.stream.connection, self._DEEP_LISTING_LIMIT_S
        with suppress(SetupError), anyio.move_on_after(limit_s):
            async with connect(
                connection.auth, connection.subjects, name="listing", wait_s=10, ping_s=limit_s
            ) as aside:
                return await Stream(aside, self.stream.kind).counts(self.subjects)
        self._missed_some = True
        return {}

    def _note(self, subject: str) -> Lane | None:
        prefix, kind, tenant, *_ = subject.split(".")
        if not is_name(tenant):
            self._has_strays = True
            return None
        lane = Lane(0, f"{prefix}.{kind}.{tenant}.>")
        self._seen_at[lane] = anyio.current_time()
        return lane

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
