"""Which workers are alive, and whether the deployment is healthy. Concurrent callers share one status request."""

import math
from typing import get_args

import anyio

from ...schemas.errors import Stage
from ...schemas.status import Alarm, Status, WorkerStatus
from ..broker.connection import Connection
from ..client import Client, HeadraceError
from ..config.deployment import GatewayView
from ..observability.alarms import alarm, diagnosed, stage_missing

BROKER = "broker"
_STATUS_TIMEOUT_S = 4.0


class WorkerRegistry:
    def __init__(self, connection: Connection, deployment: GatewayView) -> None:
        self._connection, self._client, self._deployment = connection, Client._over(connection), deployment
        self._lock = anyio.Lock()
        self._discovered_at = -math.inf
        self.status: Status | None = None
        """The last answer. None if there was none."""

    async def workers(self, max_age_s: float = 0) -> tuple[WorkerStatus, ...] | None:
        """The live workers, as of at most `max_age_s` ago. None if the broker does not answer."""
        asked_at = anyio.current_time()
        async with self._lock:
            if self._discovered_at < asked_at - max_age_s:
                started_at = anyio.current_time()
                self.status, self._discovered_at = await self._discover(), started_at
        return self.status.workers if self.status else None

    async def alarms(self, max_age_s: float = 0) -> tuple[Alarm, ...]:
        await self.workers(max_age_s)
        if (status := self.status) is None:
            return (alarm("broker_unreachable", describe_missing(BROKER)),)
        return status.alarms

    async def missing(self, max_age_s: float = 0) -> list[str]:
        """The stages that have no worker, or `BROKER` alone."""
        if (workers := await self.workers(max_age_s)) is None:
            return [BROKER]
        running = {worker.stage for worker in workers}
        return [stage for stage in get_args(Stage) if stage not in running]

    async def _discover(self) -> Status | None:
        if not self._connection.connected:
            return None
        try:
            with anyio.fail_after(_STATUS_TIMEOUT_S):
                status = await self._client.status()
        except (HeadraceError, TimeoutError):
            return None
        self._deployment.learn_max_model_len(status.max_model_len)
        return diagnosed(status) if status.healthy is None else status  # Release 1's stages do not say.


def describe_missing(part: str) -> str:
    return "The gateway cannot reach the broker." if part == BROKER else stage_missing(part).message
