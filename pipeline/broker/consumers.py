"""The durable consumers of a stage's partitions. Each exists only while its partition is in use.

So an idle tenant has nothing in the broker but its results. Deleting a consumer loses no message: the next one delivers
all that the partition holds.
"""

import hashlib
import logging
from collections.abc import Container
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import anyio

from .connection import ApiError, Unavailable
from .fair_scheduler import Partition
from .stream import Stream

log = logging.getLogger(__name__)

_IDLE_S = 30.0
# The broker's memory and its work for each message grow with a stream's consumers, so among many, idle ones go sooner.
_MANY = 256
_IDLE_AMONG_MANY_S = 3.0
_IDLE_AT_THE_LIMIT_S = 1.0
# nats-server 2.9.10 never frees a deleted consumer, so one that keeps coming back is kept for longer.
_VISITS_OF_A_REGULAR = 4
_VISITS_REMEMBERED = 4096
_IDLE_OF_A_REGULAR_S = 600.0
_NO_CONSUMER = 10014
_TOO_MANY_CONSUMERS = 10026


def consumer_name(subject: str) -> str:
    # Hashed, because the broker uses the name for a folder, and two tenants may differ by case alone.
    return hashlib.sha256(subject.encode()).hexdigest()[:24]


class Consumers:
    def __init__(self, queue: Stream, lease_s: float) -> None:
        self._connection, self._stream, self._lease_s = queue.connection, queue.name, lease_s
        self.deletions = self._connection.subjects.discovery("deleted")
        """Where a worker names each partition whose consumer it has deleted. A pull from it would get no answer."""
        self._existing: set[str] = set()
        self._used_at: dict[Partition, float] = {}
        self._is_at_the_limit = False
        self._visits: dict[Partition, int] = {}
        """How often each partition has come into use. The one that did so longest ago is first."""

    async def ensure(self, partition: Partition) -> bool:
        """Create the partition's consumer unless it is known to exist. Returns whether it does now."""
        if partition.subject in self._existing:
            return True
        config = {
            "durable_name": consumer_name(partition.subject),
            "filter_subject": partition.subject,
            "ack_policy": "explicit",
            "ack_wait": int(self._lease_s * 1e9),
            "max_deliver": -1,
            "max_ack_pending": -1,
        }
        try:
            await self._api("DURABLE.CREATE", partition, {"stream_name": self._stream, "config": config})
        except Unavailable:
            return False
        except ApiError as error:
            if not self._is_at_the_limit:
                log.warning("the broker refused a consumer on %s: %s", self._stream, error)
            self._is_at_the_limit |= error.code == _TOO_MANY_CONSUMERS
            return False
        self._existing.add(partition.subject)
        self.note_use(partition)
        return True

    def note_use(self, partition: Partition) -> None:
        if partition not in self._used_at:
            self._visits[partition] = self._visits.pop(partition, 0) + 1
            if len(self._visits) > _VISITS_REMEMBERED:
                del self._visits[next(iter(self._visits))]
        self._used_at[partition] = anyio.current_time()

    def doubt(self, subject: str) -> None:
        """Say that a partition's consumer may be gone."""
        self._existing.discard(subject)

    async def delete_idle(self, held: Container[Partition]) -> None:
        """Delete the consumers that have no lease, and have delivered nothing to any worker for a while."""
        was_at_the_limit, self._is_at_the_limit = self._is_at_the_limit, False
        for partition, used_at in sorted(self._used_at.items(), key=lambda each: each[1]):
            idle_s = _IDLE_AT_THE_LIMIT_S if was_at_the_limit else self._idle_s(partition)
            if anyio.current_time() - used_at < idle_s or partition in held:
                continue
            with suppress(Unavailable, ApiError):
                info = await self.info(partition)
                if info and not _is_idle(info, idle_s):
                    self.note_use(partition)
                elif info and self._used_at.get(partition) == used_at:
                    await self.delete(partition)

    def _idle_s(self, partition: Partition) -> float:
        if len(self._used_at) > _MANY:
            return _IDLE_AMONG_MANY_S
        is_regular = self._visits.get(partition, 0) >= _VISITS_OF_A_REGULAR
        return _IDLE_OF_A_REGULAR_S if is_regular else _IDLE_S

    async def info(self, partition: Partition) -> dict[str, Any] | None:
        try:
            return await self._api("INFO", partition)
        except ApiError as error:
            if error.code != _NO_CONSUMER:
                raise
        self._forget(partition)
        return None

    async def delete(self, partition: Partition) -> None:
        self.doubt(partition.subject)
        await self._api("DELETE", partition)
        self._forget(partition)
        await self._connection.publish(self.deletions, partition.subject.encode())

    def _forget(self, partition: Partition) -> None:
        self.doubt(partition.subject)
        self._used_at.pop(partition, None)

    async def _api(self, verb: str, partition: Partition, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return await self._connection.api(f"CONSUMER.{verb}.{self._stream}.{consumer_name(partition.subject)}", body)


async def delete_abandoned(queue: Stream, idle_s: float) -> None:
    """Delete the idle consumers that no worker remembers: a dead worker's, and those of release 1, which kept all."""
    connection, names, total = queue.connection, list[str](), 1
    while len(names) < total:
        page = await connection.api(f"CONSUMER.NAMES.{queue.name}", {"offset": len(names)}, timeout=30)
        names += page["consumers"] or ()
        total = page["total"] if page["consumers"] else 0
    for name in names:
        with suppress(ApiError, Unavailable):  # A worker may have deleted it meanwhile.
            info = await connection.api(f"CONSUMER.INFO.{queue.name}.{name}")
            subject = info["config"].get("filter_subject", "")
            if name == consumer_name(subject) and _is_idle(info, idle_s):
                await connection.api(f"CONSUMER.DELETE.{queue.name}.{name}")
                await connection.publish(connection.subjects.discovery("deleted"), subject.encode())


def _is_idle(info: dict[str, Any], idle_s: float) -> bool:
    last = datetime.fromisoformat(info["delivered"].get("last_active") or info["created"])
    return not info["num_ack_pending"] and (datetime.now(UTC) - last).total_seconds() >= idle_s
