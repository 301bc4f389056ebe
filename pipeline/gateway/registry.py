"""Which workers are alive. However many callers ask, one roll call at a time is made."""

import math

import anyio

from ...schemas.status import WorkerStatus
from ..broker.connection import Connection
from ..client import Client, HeadraceError

STAGES = ("admission", "compile", "decode", "detokenize")
BROKER = "broker"
_ANSWER_S = 3.0


class WorkerRegistry:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._client = connection, Client._over(connection)
        self._turn = anyio.Lock()
        self._called_at = -math.inf
        self._workers: tuple[WorkerStatus, ...] | None = None

    async def workers(self, max_age_s: float = 0) -> tuple[WorkerStatus, ...] | None:
        """None if the broker does not answer."""
        asked_at = anyio.current_time()
        async with self._turn:
            if self._called_at < asked_at - max_age_s:
                called_at = anyio.current_time()
                self._workers, self._called_at = await self._call(), called_at
        return self._workers

    async def missing(self, max_age_s: float = 0) -> list[str]:
        """The stages that have no worker, or `BROKER` alone."""
        if (workers := await self.workers(max_age_s)) is None:
            return [BROKER]
        running = {worker.stage for worker in workers}
        return [stage for stage in STAGES if stage not in running]

    async def _call(self) -> tuple[WorkerStatus, ...] | None:
        if not self._connection.connected:
            return None
        try:
            with anyio.fail_after(_ANSWER_S):
                return (await self._client.status()).workers
        except (HeadraceError, TimeoutError):
            return None


def absence(part: str) -> str:
    return "The gateway cannot reach the broker." if part == BROKER else f"No {part} stage is running."
