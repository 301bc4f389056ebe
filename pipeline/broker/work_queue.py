"""Pulls work from a stream's partitions, fairly and only as there is room, and holds a lease on each message.

Every partition is a durable consumer that all workers of a stage share, and a lease is its `ack_wait`. An idle worker
sends no pulls. The stream's republish wakes it, and it scans once a second for leases that have expired.

Invariant: delivery is at least once. A frozen worker may wake after its lease has passed to another, so a lease proves
nothing about ownership: only the request log does.
"""

import asyncio
import enum
import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup, TaskStatus

from .connection import ApiError, Msg, Unavailable, status_of
from .fair_scheduler import FairScheduler, Partition
from .partitions import Partitions

log = logging.getLogger(__name__)

_SCAN_INTERVAL_S = 1.0
_PULL_TIMEOUT_S = 1.0
# A notification can arrive a moment before the consumer has the message, so a short pull is repeated after this.
_PULL_AGAIN_S = 0.02
_IDLE_CONSUMER_S = 3600
_SCANS_BETWEEN_REPAIRS = 10


class Disposition(enum.Enum):
    """What to tell the broker about a delivery once its handler has returned."""

    ACK = b"+ACK"
    NAK = b"-NAK"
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


@dataclass(slots=True)
class _Pull:
    reply: str
    wanted: int
    partition: Partition = Partition(0, "")  # noqa: RUF009 - It is immutable.
    got: int = 0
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
    ) -> None:
        """With `spread`, a busy worker waits briefly before each pull, so that an idle worker gets the work.

        `room_for` replaces the limit of `capacity`. It is told how many deliveries are held from each partition, and
        is asked about the waiting partition that has the fewest.
        """
        self._room_for = room_for
        self._held_from: Counter[Partition] = Counter()
        self._partitions, self._handle, self._accepts_work = partitions, handle, accepts_work
        self._capacity, self._lease_s, self._spread = capacity, lease_s, spread
        self._connection, self._stream = partitions.stream.connection, partitions.stream.name
        self._scheduler = FairScheduler()
        self._held: dict[int, Delivery] = {}
        self._notified: set[Partition] = set()
        self._consumers: set[Partition] = set()
        self._stuck: set[tuple[Partition, int]] = set()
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

    async def serve(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Run until cancelled, and then nak every delivery that is still held."""
        try:
            async with (
                anyio.create_task_group() as self._tasks,
                self._connection.subscribe(f"{self._inbox}.*", self._on_delivery),
                self._connection.subscribe(self._partitions.notifications, self._on_notification),
            ):
                self._tasks.start_soon(self._scan_forever)
                self._tasks.start_soon(self._renew_forever)
                task_status.started()
                await self._pull_forever()
        finally:
            with anyio.move_on_after(1, shield=True):
                for delivery in self._held.values():
                    await self._connection.publish(delivery.reply, Disposition.NAK.value)

    async def _pull_forever(self) -> None:
        while True:
            self._change = anyio.Event()
            if not (self._scheduler and self._accepts_work() and (found := self._next_with_room())):
                await self._change.wait()
                continue
            partition, room = found
            if self._spread:
                room = min(room, 1 + self._capacity // 16)
                await anyio.sleep(0.004 * self.held / self._capacity if self.held < self._capacity else 0.03)
            partition, share = self._scheduler.take(room, partition)
            was_notified = partition in self._notified
            self._notified.discard(partition)
            got = await self._pull_from(partition, share)
            if got == share:
                self._scheduler.add(partition)
            elif was_notified:
                asyncio.get_running_loop().call_later(_PULL_AGAIN_S, self._schedule, partition)

    def _next_with_room(self) -> tuple[Partition, int] | None:
        partition = self._scheduler.next(self._held_from if self._room_for else {})
        room = self._room_for(partition, self._held_from) if self._room_for else self._capacity - self.held
        return (partition, room) if room > 0 else None

    async def _pull_from(self, partition: Partition, wanted: int) -> int:
        try:
            if partition not in self._consumers:
                await self._create_consumer(partition)
        except (Unavailable, ApiError) as error:
            log.log(logging.WARNING if isinstance(error, ApiError) else logging.DEBUG, "no consumer yet: %s", error)
            return 0
        pull = self._pull = _Pull(f"{self._inbox}.{next(self._pull_numbers)}", wanted, partition)
        body = json.dumps({"batch": wanted, "no_wait": True}).encode()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{_consumer_name(partition)}"
        await self._connection.publish(subject, body, reply=pull.reply)
        with anyio.move_on_after(_PULL_TIMEOUT_S) as timeout:
            await pull.over.wait()
        if timeout.cancelled_caught:
            self._consumers.discard(partition)
        return pull.got

    async def _create_consumer(self, partition: Partition) -> None:
        config = {
            "durable_name": _consumer_name(partition),
            "filter_subject": partition.subject,
            "ack_policy": "explicit",
            "ack_wait": int(self._lease_s * 1e9),
            "max_deliver": -1,
            "max_ack_pending": -1,
            "inactive_threshold": _IDLE_CONSUMER_S * 10**9,
        }
        path = f"CONSUMER.DURABLE.CREATE.{self._stream}.{_consumer_name(partition)}"
        await self._connection.api(path, {"stream_name": self._stream, "config": config})
        self._consumers.add(partition)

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
                if status not in ("404", "408"):
                    self._consumers.clear()
                pull.over.set()
            return
        pull.got += 1
        if pull.got >= pull.wanted:
            pull.over.set()
        meta = message.metadata
        seq = meta.sequence.stream
        if seq in self._held:  # Redelivered to us, as happens after a broker restart.
            self._held[seq].reply = message.reply
            return
        headers, stored_at, attempt = message.headers or {}, meta.timestamp.timestamp(), meta.num_delivered
        self._held[seq] = Delivery(message.subject, message.data, headers, seq, stored_at, attempt, message.reply)
        self._held_from[pull.partition] += 1
        self._tasks.start_soon(self._work_on, self._held[seq], pull.partition)

    async def _work_on(self, delivery: Delivery, partition: Partition) -> None:
        try:
            disposition = await self._handle(delivery)
        except Exception:
            log.exception("work on %r failed; it is redelivered when its lease expires", delivery.subject)
            disposition = Disposition.NO_REPLY
        del self._held[delivery.seq]
        self._held_from[partition] -= 1
        if not self._held_from[partition]:
            del self._held_from[partition]
        self._change.set()
        if disposition.value:
            await self._connection.publish(delivery.reply, disposition.value)

    async def _renew_forever(self) -> None:
        while True:
            await anyio.sleep(self._lease_s / 4)
            for delivery in list(self._held.values()):
                await self._connection.publish(delivery.reply, b"+WPI")

    async def _scan_forever(self) -> None:
        for count in itertools.count(1):
            partitions = await self._partitions.scan()
            for partition in partitions:
                self._scheduler.add(partition)
            self._change.set()
            if count % _SCANS_BETWEEN_REPAIRS == 0:
                self._consumers &= partitions  # The broker deletes a consumer that stays idle.
                with suppress(Unavailable, ApiError):
                    await self._repair(partitions)
            await anyio.sleep(min(_SCAN_INTERVAL_S, self._lease_s / 4))

    async def _repair(self, partitions: set[Partition]) -> None:
        """Recreate a consumer that, on two checks in a row, offers nothing while its partition holds a message.

        A broker crash can leave a consumer in that state. A new one delivers all of the partition's messages again.
        """
        stuck = set()
        for partition in partitions & self._consumers:
            info = await self._connection.api(f"CONSUMER.INFO.{self._stream}.{_consumer_name(partition)}")
            is_idle = not info["num_pending"] + info["num_ack_pending"]
            if is_idle and (first := await self._partitions.first_message(partition)):
                stuck.add((partition, first.seq))
        for partition, _ in stuck & self._stuck:
            self._consumers.discard(partition)
            await self._connection.api(f"CONSUMER.DELETE.{self._stream}.{_consumer_name(partition)}")
        self._stuck = stuck


def _consumer_name(partition: Partition) -> str:
    # Hashed, because the broker uses the name for a folder, and two tenants may differ by case alone.
    return hashlib.sha256(partition.subject.encode()).hexdigest()[:24]
