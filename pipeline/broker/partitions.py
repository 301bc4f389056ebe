"""How a work-queue stream divides into partitions, and how a worker learns which of them hold messages.

Invariant: a notification only saves time. If it is lost, a later scan finds the message's partition.
"""

import logging
import random
from contextlib import suppress
from typing import Protocol

import anyio

from ...schemas.errors import SetupError
from ...schemas.subjects import is_name, tenant_of, work_address_of
from ..observability.metrics import DROPPED
from .connection import connect
from .fair_scheduler import Partition
from .stream import Stored, Stream

log = logging.getLogger(__name__)


class Partitions(Protocol):
    stream: Stream
    notifications: str
    """The subject on which the stream republishes the headers of these partitions' new messages."""

    def on_notification(self, subject: str, seq: int) -> Partition | None:
        """Note that a message was stored. Returns its partition, if this worker serves that one."""

    async def scan(self) -> set[Partition]:
        """The partitions that hold messages, leased or not."""

    async def first_message(self, partition: Partition) -> Stored | None:
        """The partition's oldest message, read from the stream and not through its consumer."""

    def note_idle(self, partition: Partition) -> None:
        """Say that the partition's consumer has no message, waiting or leased."""


class StagePartitions:
    """A stage's part of the work stream, with a partition for each rank, priority class and tenant."""

    def __init__(self, stream: Stream, stage: str, rank: int | None = None) -> None:
        self.stream, self._rank = stream, rank
        self.subjects = stream.subject(stage, ">")
        self.notifications = stream.connection.subjects.live("work", stage, ">")

    def on_notification(self, subject: str, seq: int) -> Partition | None:
        return self._partition_of(subject)

    async def scan(self) -> set[Partition]:
        return set(filter(None, map(self._partition_of, await self.stream.counts(self.subjects))))

    async def first_message(self, partition: Partition) -> Stored | None:
        return await self.stream.next(partition.subject)

    def note_idle(self, partition: Partition) -> None:
        pass

    def _partition_of(self, subject: str) -> Partition | None:
        address = work_address_of(subject)
        return Partition(address.priority_class, subject) if address and address.rank in (None, self._rank) else None


class DecodePartitions(StagePartitions):
    """Decode also has partitions whose items prefer one worker. That one is woken for them, and the others only scan.

    So if it is full, frozen or dead, another takes its items within a scan or two, with no need to know which it is.
    """

    # The preferred worker has this long to take an item.
    _HEAD_START_S = 0.4
    # Most of the others' partitions hold only leased items, so a worker tries a random part: about this many try each.
    _WORKERS_FOR_A_PARTITION = 2
    # After a start, or once it has got another worker's item, a worker tries them all for this long.
    _THOROUGH_S = 2.5

    def __init__(self, stream: Stream, rank: int | None, worker: str) -> None:
        super().__init__(stream, "decode", rank)
        self._worker = worker
        self._notified_at: dict[str, float] = {}
        self._thorough_until: float | None = None

    def note_delivery(self, subject: str) -> None:
        """Another worker's item means that workers are full or gone, so that more items may be waiting."""
        if self._other_worker_of(subject):
            self._thorough_until = anyio.current_time() + self._THOROUGH_S

    def on_notification(self, subject: str, seq: int) -> Partition | None:
        if self._other_worker_of(subject):
            self._notified_at.setdefault(subject, anyio.current_time())
            return None
        return self._partition_of(subject)

    async def scan(self) -> set[Partition]:
        workers = {partition: self._other_worker_of(partition.subject) for partition in await super().scan()}
        now = anyio.current_time()
        since, self._thorough_until = now - self._HEAD_START_S, self._thorough_until or now + self._THOROUGH_S
        self._notified_at = {subject: at for subject, at in self._notified_at.items() if at > since}
        others = len(set(workers.values()) - {None}) or 1
        chance = 1 if now <= self._thorough_until else self._WORKERS_FOR_A_PARTITION / others
        return {
            partition
            for partition, worker in workers.items()
            if worker is None or (partition.subject not in self._notified_at and random.random() < chance)
        }

    def _other_worker_of(self, subject: str) -> str | None:
        address = work_address_of(subject)
        return address.worker if address and address.worker != self._worker else None


class TenantPartitions:
    """The requests or the cancels stream, which publishers fill directly, with a partition for each tenant.

    The broker can list subjects but not tenants, and each message has its own subject, so listing a deep stream takes
    seconds. A deep stream is listed only if a notification was missed. Otherwise the notified tenants are remembered.
    """

    _SHALLOW_MESSAGES = 2000
    _DEEP_LISTING_INTERVAL_S = 60.0
    _DEEP_LISTING_LIMIT_S = 600
    _REMEMBERED_S = 10.0

    def __init__(self, stream: Stream) -> None:
        self.stream, self.subjects = stream, stream.subject(">")
        self.notifications = stream.connection.subjects.live(stream.kind, ">")
        self._seen_at: dict[Partition, float] = {}
        self._is_deep = self._missed_some = self._has_illegal = False
        self._listed_at = -self._DEEP_LISTING_INTERVAL_S
        self._listed_at_reconnects: int | None = None
        self._notified_to = self._scanned_to = self._illegal_sought_to = 0

    def report_illegal(self, subject: str) -> None:
        what = "cancel" if self.stream.kind == "cancels" else "request"
        log.warning("dropped a %s with an illegal tenant or id: %r", what, subject[:300])
        DROPPED.labels(what).inc()

    def on_notification(self, subject: str, seq: int) -> Partition | None:
        self._missed_some |= seq > self._notified_to + 1
        self._notified_to = max(self._notified_to, seq)
        return self._note(subject)

    async def scan(self) -> set[Partition]:
        # By now a notification should have come for every message that the previous scan saw.
        self._missed_some |= self._notified_to < self._scanned_to
        state = (await self.stream.info())["state"]
        self._is_deep, self._scanned_to = state["messages"] > self._SHALLOW_MESSAGES, state["last_seq"]
        now, reconnects = anyio.current_time(), self.stream.connection.reconnects
        overdue = self._missed_some and now - self._listed_at > self._DEEP_LISTING_INTERVAL_S
        if not self._is_deep or overdue or reconnects != self._listed_at_reconnects:
            self._listed_at_reconnects, self._missed_some = None, False  # A listing that fails is due again.
            self._listed_at = now if self._is_deep else self._listed_at
            self._seen_at, self._notified_to = {}, max(self._notified_to, self._scanned_to)
            for subject in await self._list() if state["messages"] else ():
                self._note(subject)
            self._listed_at_reconnects = reconnects
        elif oldest := await self.stream.next(self.subjects, state["first_seq"] - 1):
            self._note(oldest.subject)
        if self._has_illegal:
            await self._drop_some_illegal()
        return set(self._seen_at)

    async def first_message(self, partition: Partition) -> Stored | None:
        if not self._is_deep:
            return await self.stream.next(partition.subject)
        # A search would scan the whole stream, so a tenant's message is found only once it is the oldest of all.
        oldest = await self.stream.next(self.subjects)
        return oldest if oldest and self._note(oldest.subject) == partition else None

    def note_idle(self, partition: Partition) -> None:
        if self._is_deep and anyio.current_time() - self._seen_at.get(partition, 0) > self._REMEMBERED_S:
            self._seen_at.pop(partition, None)

    async def _list(self) -> dict[str, int]:
        if not self._is_deep:
            return await self.stream.counts(self.subjects)
        # Use a second connection, because the broker reads nothing from a connection during a listing, not even a ping.
        first, limit_s = self.stream.connection, self._DEEP_LISTING_LIMIT_S
        with suppress(SetupError), anyio.move_on_after(limit_s):
            async with connect(first.auth, first.subjects, name="listing", wait_s=10, ping_s=limit_s) as second:
                return await Stream(second, self.stream.kind).counts(self.subjects, timeout=30)
        self._missed_some = True
        return {}

    def _note(self, subject: str) -> Partition | None:
        if not is_name(tenant := tenant_of(subject)):
            self._has_illegal = True
            return None
        partition = Partition(0, self.stream.subject(tenant, ">"))
        self._seen_at[partition] = anyio.current_time()
        return partition

    async def _drop_some_illegal(self) -> None:
        # An illegal tenant may be a wildcard, which no filter can select, so these messages are read one by one.
        for _ in range(200):
            stored = await self.stream.next(self.subjects, self._illegal_sought_to)
            if stored is None:
                self._has_illegal = False
                return
            self._illegal_sought_to = stored.seq
            if not is_name(tenant_of(stored.subject)):
                self.report_illegal(stored.subject)
                await self.stream.delete(stored.seq)
