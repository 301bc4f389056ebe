"""Heartbeats: every worker describes itself once a second, and the few that need to know the others listen.

Release 1's workers send none. They describe themselves on the same subject, but only when someone calls.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskStatus
from pydantic import ValidationError

from ...schemas.status import WorkerStatus
from ..broker.connection import Connection, Msg
from ..observability.metrics import DROPPED

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_CHANGE_CHECK_S = 0.2
_SILENCE_S = 2.5
_CALL_ANSWERED_S = 0.5
# A worker of release 1 that misses a call may only be reconnecting, and is never heard unless the calls go on.
_CALLS_UNTIL_GONE = 100


async def send_heartbeats(
    connection: Connection, describe: Callable[[], WorkerStatus], *, task_status: TaskStatus[None]
) -> None:
    """One goes out early if the worker's number of requests or its alarms have changed, and a last one as it leaves."""
    subject = connection.subjects.discovery("here")

    async def answer(_: Msg) -> None:
        await connection.publish(subject, describe().encode())

    async with connection.subscribe(connection.subjects.discovery("call"), answer):
        await connection.publish(subject, describe().encode())
        task_status.started()
        sent, sent_at = None, -math.inf
        try:
            while True:
                await anyio.sleep(_CHANGE_CHECK_S)
                status = describe()
                state = status.requests, [each.name for each in status.alarms or ()], connection.reconnects
                if state != sent or anyio.current_time() - sent_at > _INTERVAL_S - _CHANGE_CHECK_S / 2:
                    sent, sent_at = state, anyio.current_time()
                    await connection.publish(subject, status.encode())
        finally:
            with anyio.move_on_after(1, shield=True):
                await connection.publish(subject, describe().model_copy(update={"leaving": True}).encode())


async def workers_now(connection: Connection) -> list[WorkerStatus]:
    """For a process that does not listen to heartbeats. It calls, and listens for a moment."""
    async with (workers := LiveWorkers(connection, lambda _: None)).listening():
        return await workers.current()


class LiveWorkers:
    """What a listener knows from the heartbeats."""

    def __init__(self, connection: Connection, on_heartbeat: Callable[[WorkerStatus], None]) -> None:
        self._connection, self._on_heartbeat = connection, on_heartbeat
        self._heard: dict[str, tuple[float, WorkerStatus]] = {}
        self._called_at, self._reconnects = -math.inf, connection.reconnects
        self._calls_without_release_1 = _CALLS_UNTIL_GONE

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        async with self._connection.listen(self._connection.subjects.discovery("here"), self._take):
            await self._call()
            yield

    def last_known(self) -> list[WorkerStatus]:
        return [status for _, status in self._heard.values()]

    async def current(self) -> list[WorkerStatus]:
        """It waits only where heartbeats cannot tell: at the start, after a reconnect, and for release 1's workers."""
        if self._calls_without_release_1 < _CALLS_UNTIL_GONE or self._reconnects != self._connection.reconnects:
            await self._call()
        await anyio.sleep_until(self._called_at + _CALL_ANSWERED_S)
        self._forget_silent(release_1_too=True)
        return self.last_known()

    async def _call(self) -> None:
        self._calls_without_release_1 += 1
        self._called_at, self._reconnects = anyio.current_time(), self._connection.reconnects
        await self._connection.publish(self._connection.subjects.discovery("call"))

    def _forget_silent(self, *, release_1_too: bool) -> None:
        since = anyio.current_time() - _SILENCE_S
        for name, (heard_at, status) in list(self._heard.items()):
            if heard_at < since and (status.version or release_1_too):
                del self._heard[name]

    def _take(self, message: Msg) -> None:
        try:
            status = WorkerStatus.model_validate_json(message.data)
        except ValidationError:
            log.warning("dropped a worker's description that cannot be read")
            DROPPED.labels("discovery").inc()
            return
        if status.worker not in self._heard:
            self._forget_silent(release_1_too=False)
        self._heard[status.worker] = anyio.current_time(), status
        if status.version is None:
            self._calls_without_release_1 = 0
        if status.leaving:
            del self._heard[status.worker]
        self._on_heartbeat(status)
