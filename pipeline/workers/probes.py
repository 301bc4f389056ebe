"""Whether this process is ready to serve, and whether a restart would help it. The port's threads ask both."""

import asyncio

from ..observability.alarms import why_unhealthy
from .base import Worker
from .watchdog import Watchdog

_LOOP_ANSWER_S = 2.0


class Probes:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._loop = watchdog, asyncio.get_running_loop()
        self.worker: Worker | None = None
        """Set once it is ready."""

    def why_not_ready(self) -> str:
        if (worker := self.worker) is None:
            return "The stage is starting."

        async def ask() -> str:
            return why_unhealthy(worker.alarms())

        answer = asyncio.run_coroutine_threadsafe(ask(), self._loop)
        try:
            return answer.result(_LOOP_ANSWER_S)
        except TimeoutError:
            answer.cancel()
            return f"The event loop has not answered for {_LOOP_ANSWER_S:g} s."

    def why_not_live(self) -> str:
        """A missing broker, a full stream or a slow start is no reason: a new process would meet the same."""
        stalls = (self._watchdog.loop, self.worker.stall if self.worker else None)
        if any(stall and stall.is_hang for stall in stalls):
            return "The stage has made no progress for longer than --step-timeout."
        if self.worker and self.worker.connection.closed.is_set():
            return "The broker has closed the connection for good."
        return ""
