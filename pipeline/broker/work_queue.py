"""Takes work from a stream's lanes in fair turns, only as there is room, and holds a lease on each piece.

Every lane is a durable consumer that all workers of a stage share. An idle worker sends no pulls: it is woken by the
stream's republish, and looks once a second for leases that have run out.
"""

import asyncio
import enum
import hashlib
import itertools
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup, TaskStatus

from .connection import ApiError, Msg, Unavailable, status_of
from .fair_scheduler import FairScheduler, Lane
from .partitions import Lanes

log = logging.getLogger(__name__)

_SURVEY_INTERVAL_S = 1.0
_PULL_TIMEOUT_S = 1.0
# A consumer can learn of a message a moment after the stream has announced it.
_SECOND_LOOK_S = 0.02
_IDLE_CONSUMER_S = 3600
_SURVEYS_BETWEEN_REPAIRS = 10


class Outcome(enum.Enum):
    DONE = b"+ACK"
    GIVE_BACK = b"-NAK"
    FENCED = b""
    """Another worker owns it. Acks are not fenced, so any word from us would act on that worker's lease."""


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
    got: int = 0
    over: anyio.Event = field(default_factory=anyio.Event)


class WorkQueue:
    def __init__(
        self,
        lanes: Lanes,
        handle: Callable[[Delivery], Awaitable[Outcome]],
        *,
        capacity: int,
        lease_s: float,
        is_open: Callable[[], bool] = lambda: True,
        spread: bool = False,
    ) -> None:
        """With `spread`, a busy worker hesitates, so that an idle one gets the work."""
        self._lanes, self._handle, self._is_open = lanes, handle, is_open
        self._capacity, self._lease_s, self._spread = capacity, lease_s, spread
        self._connection, self._stream = lanes.stream.connection, lanes.stream.name
        self._rota = FairScheduler()
        self._held: dict[int, Delivery] = {}
        self._announced: set[Lane] = set()
        self._consumers: set[Lane] = set()
        self._stuck: set[tuple[Lane, int]] = set()
        self._inbox = self._connection.new_inbox()
        self._pull_numbers = itertools.count()
        self._pull = _Pull("", 0)
        self._change = anyio.Event()
        self._tasks: TaskGroup

    @property
    def held(self) -> int:
        return len(self._held)

    def poke(self) -> None:
        """Say that `is_open` may have changed."""
        self._change.set()

    async def serve(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Run until cancelled, and then give back what is held."""
        prefix, _, rest = self._lanes.subjects.partition(".")
        try:
            async with (
                anyio.create_task_group() as self._tasks,
                self._connection.subscribe(f"{self._inbox}.*", self._on_delivery),
                self._connection.subscribe(f"{prefix}.wake.{rest}", self._on_announcement),
            ):
                self._tasks.start_soon(self._survey_for_ever)
                self._tasks.start_soon(self._renew_for_ever)
                task_status.started()
                await self._pull_for_ever()
        finally:
            with anyio.move_on_after(1, shield=True):
                for delivery in self._held.values():
                    await self._connection.publish(delivery.reply, Outcome.GIVE_BACK.value)

    async def _pull_for_ever(self) -> None:
        while True:
            self._change = anyio.Event()
            if not (self._rota and self.held < self._capacity and self._is_open()):
                await self._change.wait()
                continue
            room = self._capacity - self.held
            if self._spread:
                room = min(room, 1 + self._capacity // 16)
                await anyio.sleep(0.004 * self.held / self._capacity)
            lane, share = self._rota.take(room)
            was_announced = lane in self._announced
            self._announced.discard(lane)
            got = await self._pull_from(lane, share)
            if got == share:
                self._rota.add(lane)
            elif was_announced:
                asyncio.get_running_loop().call_later(_SECOND_LOOK_S, self._line_up, lane)

    async def _pull_from(self, lane: Lane, wanted: int) -> int:
        try:
            if lane not in self._consumers:
                await self._create_consumer(lane)
        except (Unavailable, ApiError) as error:
            log.log(logging.WARNING if isinstance(error, ApiError) else logging.DEBUG, "no consumer yet: %s", error)
            return 0
        pull = self._pull = _Pull(f"{self._inbox}.{next(self._pull_numbers)}", wanted)
        body = json.dumps({"batch": wanted, "no_wait": True}).encode()
        await self._connection.publish(
            f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{_name(lane)}", body, reply=pull.reply
        )
        with anyio.move_on_after(_PULL_TIMEOUT_S) as silence:
            await pull.over.wait()
        if silence.cancelled_caught:
            self._consumers.discard(lane)
        return pull.got

    async def _create_consumer(self, lane: Lane) -> None:
        config = {
            "durable_name": _name(lane),
            "filter_subject": lane.subject,
            "ack_policy": "explicit",
            "ack_wait": int(self._lease_s * 1e9),
            "max_deliver": -1,
            "max_ack_pending": -1,
            "inactive_threshold": _IDLE_CONSUMER_S * 10**9,
        }
        path = f"CONSUMER.DURABLE.CREATE.{self._stream}.{_name(lane)}"
        await self._connection.api(path, {"stream_name": self._stream, "config": config})
        self._consumers.add(lane)

    async def _on_announcement(self, message: Msg) -> None:
        seq = (message.headers or {}).get("Nats-Sequence", "")  # A publisher's own headers are among these.
        if lane := self._lanes.hear(message.subject.replace(".wake.", ".", 1), int(seq) if seq.isdecimal() else 0):
            self._announced.add(lane)
            self._line_up(lane)

    def _line_up(self, lane: Lane) -> None:
        self._rota.add(lane)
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
        if seq in self._held:  # Our own lease lapsed, as it does when the broker restarts.
            self._held[seq].reply = message.reply
            return
        delivery = self._held[seq] = Delivery(
            message.subject,
            message.data,
            message.headers or {},
            seq,
            meta.timestamp.timestamp(),
            meta.num_delivered,
            message.reply,
        )
        self._tasks.start_soon(self._work_on, delivery)

    async def _work_on(self, delivery: Delivery) -> None:
        try:
            outcome = await self._handle(delivery)
        except Exception:
            log.exception("work on %r failed; it comes back when its lease runs out", delivery.subject)
            outcome = Outcome.FENCED
        del self._held[delivery.seq]
        self._change.set()
        if outcome.value:
            await self._connection.publish(delivery.reply, outcome.value)

    async def _renew_for_ever(self) -> None:
        while True:
            await anyio.sleep(self._lease_s / 4)
            for delivery in list(self._held.values()):
                await self._connection.publish(delivery.reply, b"+WPI")

    async def _survey_for_ever(self) -> None:
        for count in itertools.count(1):
            lanes = await self._lanes.survey()
            for lane in lanes:
                self._rota.add(lane)
            self._change.set()
            if count % _SURVEYS_BETWEEN_REPAIRS == 0:
                self._consumers &= lanes  # The broker deletes a consumer that stays idle.
                with suppress(Unavailable, ApiError):
                    await self._repair(lanes)
            await anyio.sleep(min(_SURVEY_INTERVAL_S, self._lease_s / 4))

    async def _repair(self, lanes: set[Lane]) -> None:
        """After a crash, a consumer and its stream can disagree on what is done. A new consumer offers it all again."""
        stuck = set()
        for lane in lanes & self._consumers:
            info = await self._connection.api(f"CONSUMER.INFO.{self._stream}.{_name(lane)}")
            if not info["num_pending"] + info["num_ack_pending"] and (first := await self._lanes.left_in(lane)):
                stuck.add((lane, first.seq))
        for lane, _ in stuck & self._stuck:
            self._consumers.discard(lane)
            await self._connection.api(f"CONSUMER.DELETE.{self._stream}.{_name(lane)}")
        self._stuck = stuck


def _name(lane: Lane) -> str:
    # A consumer's name is also a folder's, and tenants may differ by case alone.
    return hashlib.sha256(lane.subject.encode()).hexdigest()[:24]
