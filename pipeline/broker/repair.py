"""Finds a stored message that its consumer will never deliver, and deletes that consumer so that the next one does.

A broker's crash or a cluster's election can leave such a message. The consumer's counts do not show it, since a busy
partition's are never zero, and on nats-server 2.9 they stay too high after such a fault. So a message is judged by what
workers see: pulls go past it, and nobody renews its lease.

Only a partition's oldest message is judged, so a lost one waits until the older ones have ended. A new consumer loses
nothing, but it delivers the partition's running requests again, as if for the first time. One that changes decode
workers counts that as a crash.
"""

import logging
import random
import secrets
from collections.abc import Container
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import anyio

from .connection import REQUEST_TIMEOUT_S, ApiError, Msg, Unavailable
from .consumers import Consumers, consumer_name
from .fair_scheduler import Partition
from .partitions import Partitions
from .stream import Stored

log = logging.getLogger(__name__)

_WATCHED_AT_ONCE = 64
# An ack's subject has a short form, and a long one that names the domain and the account.
_ACK_PREFIXES = ("$JS.ACK", "$JS.ACK.*.*")
_ECHO = b"echo "
_DENIED = 'violation for subscription to "$js.ack.'


class _Oldest(NamedTuple):
    partition: Partition
    seq: int
    consumer_created: str
    has_leases: bool
    """Whether the consumer counts any of its messages as leased."""


def _oldest_of(partition: Partition, first: Stored, info: dict[str, Any]) -> _Oldest:
    return _Oldest(partition, first.seq, info["created"], info["num_ack_pending"] > 0)


class Repair:
    def __init__(self, partitions: Partitions, consumers: Consumers, held: Container[int]) -> None:
        self._partitions, self._consumers, self._held = partitions, consumers, held
        self._connection, self._stream = partitions.stream.connection, partitions.stream.name
        self._oldest: set[_Oldest] = set()
        self._pulled: set[Partition] = set()
        self._may_listen = True

    def note_pull(self, partition: Partition) -> None:
        """Say that a pull was answered, and not with redeliveries alone. Those come first, so none was waiting."""
        self._pulled.add(partition)

    async def check(self, nonempty: set[Partition]) -> None:
        """A message is suspect if it is its partition's oldest on two checks in a row, with a pull between them."""
        before, pulled, suspects, lease_s = self._oldest, self._pulled, list[_Oldest](), 0.0
        self._oldest, self._pulled = set(), set()
        with suppress(Unavailable, ApiError):
            for partition in nonempty & pulled:
                if not (info := await self._consumers.info(partition)):
                    continue
                first = await self._partitions.first_message(partition)
                if not info["num_pending"] + info["num_ack_pending"]:
                    self._partitions.note_idle(partition)
                if not first or first.seq in self._held:
                    continue
                self._oldest.add(oldest := _oldest_of(partition, first, info))
                if oldest in before and not oldest.has_leases:
                    await self._replace_consumer(oldest)
                elif oldest in before:
                    suspects.append(oldest)
                    lease_s = max(lease_s, info["config"]["ack_wait"] / 1e9)
            watched = random.sample(suspects, min(len(suspects), _WATCHED_AT_ONCE))
            for oldest in await self._without_a_lease(watched, lease_s) if watched and self._may_listen else ():
                await self._replace_consumer(oldest)

    async def _without_a_lease(self, suspects: list[_Oldest], lease_s: float) -> set[_Oldest]:
        """Listen to the suspects' ack subjects, on which a worker of any release renews its lease."""
        connection, silent, echoes, settled = self._connection, set(suspects), set[_Oldest](), anyio.Event()
        reconnects, echo = connection.reconnects, _ECHO + secrets.token_hex(8).encode()

        def hear(suspect: _Oldest, message: Msg) -> None:
            if message.data == echo:
                echoes.add(suspect)
            elif not message.data.startswith(_ECHO):
                silent.discard(suspect)
            if silent <= echoes:
                settled.set()

        async def listen_for(seconds: float) -> None:
            with anyio.move_on_after(seconds):
                await settled.wait()

        async with AsyncExitStack() as stack:
            for each in suspects:
                for prefix in _ACK_PREFIXES:
                    subject = self._ack_subject(prefix, each, "*", ">")
                    await stack.enter_async_context(connection.listen(subject, partial(hear, each)))
            await listen_for(1.5 * lease_s)  # A dead worker's lease runs out.
            self._pulled -= {each.partition for each in silent}
            await listen_for(lease_s)  # A pull would now get the message.
            pulled = set(self._pulled)
            await listen_for(lease_s / 2)  # Another worker that got it renews its lease.
            # Silence means nothing unless this worker could hear. The broker ignores a subject as short as the echo's.
            for each in list(silent):
                await connection.publish(self._ack_subject(_ACK_PREFIXES[0], each, "0", "0"), echo)
            await listen_for(REQUEST_TIMEOUT_S)
        if not settled.is_set() and _DENIED in str(connection.last_error).lower():
            log.warning("let this user subscribe to $JS.ACK.>, or a message that the broker fails to deliver may wait")
            self._may_listen = False
        return {each for each in silent & echoes if each.partition in pulled and connection.reconnects == reconnects}

    def _ack_subject(self, prefix: str, oldest: _Oldest, attempt: str, rest: str) -> str:
        return f"{prefix}.{self._stream}.{consumer_name(oldest.partition.subject)}.{attempt}.{oldest.seq}.{rest}"

    async def _replace_consumer(self, oldest: _Oldest) -> None:
        partition = oldest.partition
        first, info = await self._partitions.first_message(partition), await self._consumers.info(partition)
        if first and info and _oldest_of(partition, first, info) == oldest:  # No other worker was first.
            log.warning("the broker does not deliver message %d of %s; replacing its consumer", first.seq, self._stream)
            await self._consumers.delete(partition)
