"""Pulls work from a stream's partitions, fairly and only as there is room, and holds a lease on each message.

Every partition is a durable consumer that all workers of a stage share, and a lease is its `ack_wait`. An idle worker
sends no pulls. The stream's republish wakes it, and it scans once a second for leases that have expired.

Invariant: delivery is at least once. A frozen worker may wake after its lease has passed to another, so a lease proves
nothing about ownership: only the request log does.
"""

import asyncio
import enum
import itertools
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup, TaskStatus
from pydantic import ValidationError

from .background import keep_running, keep_running_or_exit
from .connection import Msg, status_of
from .consumers import Consumers, consumer_name
from .fair_scheduler import FairScheduler, Partition
from .partitions import Partitions
from .repair import Repair
from .set_aside import set_aside

log = logging.getLogger(__name__)

_SCAN_INTERVAL_S = 1.0
_PULL_TIMEOUT_S = 1.0
# A notification can arrive a moment before the consumer has the message, so a short pull is repeated after this.
_PULL_AGAIN_S = 0.02
_SCANS_BETWEEN_REPAIRS = 10


class Disposition(enum.Enum):
    """What to tell the broker about a delivery once its handler has returned."""

    ACK = b"+ACK"
    NAK = b"-NAK"
    IN_PROGRESS = b"+WPI"
    """The message comes again after a whole lease."""
    NO_REPLY = None
    """For a fenced worker. Acks are not fenced, so an ack or a nak would act on the new owner's lease."""


@dataclass(slots=True)
class Delivery:
    subject: str
    data: bytes
    headers: dict[str, str]
    seq: int
    stored_at: float
    attempt: int
    reply: str
    behind: int
    """How many more of its partition's messages were waiting."""
    partition: Partition


@dataclass(slots=True)
class _Pull:
    reply: str
    wanted: int
    partition: Partition = Partition(0, "")  # noqa: RUF009 - It is immutable.
    got: int = 0
    redelivered: int = 0
    has_failed: bool = False
    over: anyio.Event = field(default_factory=anyio.Event)


class WorkQueue:
    def __init__(
        self,
        partitions: Partitions,
        handle: Callable[[Delivery], Awaitable[Disposition]],
        *,
        capacity: int,
        lease_s: float,
        accepts_work: Callable[[], bool] = lambda: True,
        spread: bool = False,
        room_for: Callable[[Partition, Counter[Partition]], int] | None = None,
        may_pull: Callable[[Partition], bool] = lambda _: True,
    ) -> None:
        """With `spread`, a busy worker waits briefly before each pull, so that an idle worker gets the work.

        `room_for` replaces the limit of `capacity`. It is told how many deliveries are held from each partition,
        without those that are `resting`, and is asked about the waiting partition that has the fewest.

        A partition that `may_pull` rejects holds up no other. It is asked about again when a delivery ends or rests.
        """
        self._room_for, self._may_pull = room_for, may_pull
        self._passed_over: set[Partition] = set()
        self._held_from: Counter[Partition] = Counter()
        self._active_from: Counter[Partition] = Counter()
        self._partitions, self._handle, self._accepts_work = partitions, handle, accepts_work
        self._capacity, self._lease_s, self._spread = capacity, lease_s, spread
        self._connection, self._stream = partitions.stream.connection, partitions.stream.name
        self._scheduler = FairScheduler()
        self._held: dict[int, Delivery] = {}
        self._notified: set[Partition] = set()
        self._consumers = Consumers(partitions.stream, lease_s)
        self._repair = Repair(partitions, self._consumers, self._held)
        self._nonempty: set[Partition] = set()
        self._scan_interval_s = min(_SCAN_INTERVAL_S, lease_s / 4)
        self._inbox = self._connection.new_inbox()
        self._pull_numbers = itertools.count()
        self._pull = _Pull("", 0)
        self._change = anyio.Event()
        self._tasks: TaskGroup

    @property
    def held(self) -> int:
        return len(self._held)

    def wake(self) -> None:
        """Say that `accepts_work` may have changed."""
        self._change.set()

    @contextmanager
    def resting(self, delivery: Delivery) -> Iterator[None]:
        """Meanwhile the delivery keeps its lease, but takes nothing of its tenant's share of the worker."""
        self._deactivate(delivery)
        try:
            yield
        finally:
            self._active_from[delivery.partition] += 1

    async def serve(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Run until cancelled, and then nak every delivery that is still held."""
        try:
            async with (
                anyio.create_task_group() as self._tasks,
                self._connection.subscribe(f"{self._inbox}.*", self._on_delivery),
                self._connection.subscribe(self._partitions.notifications, self._on_notification),
                self._connection.listen(self._consumers.deletions, self._on_deletion),
            ):
                self._tasks.start_soon(keep_running_or_exit, self._scan_forever, f"scanning {self._stream}")
                self._tasks.start_soon(keep_running, self._repair_forever, f"checking {self._stream}'s consumers")
                self._tasks.start_soon(keep_running_or_exit, self._renew_forever, "renewing leases")
                self._tasks.start_soon(keep_running, self._delete_idle_forever, "deleting idle consumers")
                task_status.started()
                await keep_running_or_exit(self._pull_forever, f"pulling from {self._stream}")
        finally:
            with anyio.move_on_after(1, shield=True):
                for delivery in self._held.values():
                    await self._connection.publish(delivery.reply, Disposition.NAK.value)

    async def _pull_forever(self) -> None:
        got = 0
        while True:
            self._change = anyio.Event()
            if not (self._scheduler and self._accepts_work() and (found := self._next_with_room())):
                await self._change.wait()
                continue
            partition, room = found
            # What only a scan has found is nearly always leased already, and a wait for each would hold up real work.
            if self._spread and (got or partition in self._notified):
                await anyio.sleep(0.004 * self.held / self._capacity if self.held < self._capacity else 0.03)
            partition, share = self._scheduler.take(room, partition)
            if self._spread:  # The limit is on one pull, or several tenants would each get one message a round trip.
                share = min(share, 1 + self._capacity // 16)
            was_notified = partition in self._notified
            self._notified.discard(partition)
            got = await self._pull_from(partition, share)
            if got == share:
                self._scheduler.add(partition)
            elif was_notified:
                asyncio.get_running_loop().call_later(_PULL_AGAIN_S, self._schedule, partition)

    def _next_with_room(self) -> tuple[Partition, int] | None:
        while not self._may_pull(partition := self._scheduler.next(self._active_from)):
            self._scheduler.take(0, partition)
            self._passed_over.add(partition)
            if not self._scheduler:
                return None
        room = self._room_for(partition, self._active_from) if self._room_for else self._capacity - self.held
        return (partition, room) if room > 0 else None

    async def _pull_from(self, partition: Partition, wanted: int) -> int:
        if not await self._consumers.ensure(partition):
            return 0
        pull = self._pull = _Pull(f"{self._inbox}.{next(self._pull_numbers)}", wanted, partition)
        body = json.dumps({"batch": wanted, "no_wait": True}).encode()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{consumer_name(partition.subject)}"
        await self._connection.publish(subject, body, reply=pull.reply)
        with anyio.move_on_after(_PULL_TIMEOUT_S) as timeout:
            await pull.over.wait()
        if timeout.cancelled_caught or pull.has_failed:
            self._consumers.doubt(partition.subject)
        elif pull.redelivered < wanted:
            self._repair.note_pull(partition)
        return pull.got

    def _on_deletion(self, message: Msg) -> None:
        self._consumers.doubt(subject := message.data.decode())
        if subject == self._pull.partition.subject:
            self._pull.has_failed = True
            self._pull.over.set()

    async def _on_notification(self, message: Msg) -> None:
        seq = (message.headers or {}).get("Nats-Sequence", "")  # The publisher may have set this header to anything.
        subject = self._connection.subjects.notified(message.subject)
        if partition := self._partitions.on_notification(subject, int(seq) if seq.isdecimal() else 0):
            self._notified.add(partition)
            self._schedule(partition)

    def _schedule(self, partition: Partition) -> None:
        self._scheduler.add(partition)
        self._change.set()

    async def _on_delivery(self, message: Msg) -> None:
        pull = self._pull
        if status := status_of(message):
            if message.subject == pull.reply:
                pull.has_failed = status not in ("404", "408")
                pull.over.set()
            return
        meta = message.metadata
        pull.got += 1
        pull.redelivered += meta.num_delivered > 1
        self._consumers.note_use(pull.partition)
        if pull.got >= pull.wanted:
            pull.over.set()
        seq = meta.sequence.stream
        if seq in self._held:  # Redelivered to us, as happens after a broker restart.
            self._held[seq].reply = message.reply
            return
        headers, stored_at, attempt = message.headers or {}, meta.timestamp.timestamp(), meta.num_delivered
        behind, partition = meta.num_pending, pull.partition
        self._held[seq] = Delivery(
            message.subject, message.data, headers, seq, stored_at, attempt, message.reply, behind, partition
        )
        self._held_from[partition] += 1
        self._active_from[partition] += 1
        self._tasks.start_soon(self._work_on, self._held[seq])

    async def _work_on(self, delivery: Delivery) -> None:
        try:
            disposition = await self._handle(delivery)
        except (ValidationError, json.JSONDecodeError):
            await set_aside(self._partitions.stream, delivery.seq, delivery.subject, delivery.data)
            disposition = Disposition.ACK
        except Exception:
            log.exception("work on %r failed; it is redelivered when its lease expires", delivery.subject)
            disposition = Disposition.IN_PROGRESS
        del self._held[delivery.seq]
        _take_one(self._held_from, delivery.partition)
        self._deactivate(delivery)
        if disposition.value:
            await self._connection.publish(delivery.reply, disposition.value)

    def _deactivate(self, delivery: Delivery) -> None:
        _take_one(self._active_from, delivery.partition)
        while self._passed_over:
            self._scheduler.add(self._passed_over.pop())
        self._change.set()

    async def _renew_forever(self) -> None:
        while True:
            await anyio.sleep(self._lease_s / 4)
            for delivery in list(self._held.values()):
                await self._connection.publish(delivery.reply, Disposition.IN_PROGRESS.value)

    async def _scan_forever(self) -> None:
        while True:
            self._nonempty = await self._partitions.scan()
            for partition in self._nonempty:
                self._scheduler.add(partition)
            self._change.set()
            await anyio.sleep(self._scan_interval_s)

    async def _repair_forever(self) -> None:
        while True:
            await anyio.sleep(_SCANS_BETWEEN_REPAIRS * self._scan_interval_s)
            await self._repair.check(self._nonempty)

    async def _delete_idle_forever(self) -> None:
        while True:
            await anyio.sleep(_SCAN_INTERVAL_S)
            await self._consumers.delete_idle(self._held_from)


def _take_one(counts: Counter[Partition], partition: Partition) -> None:
    counts[partition] -= 1
    if not counts[partition]:
        del counts[partition]
