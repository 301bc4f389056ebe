"""Carries out cancels and timeouts, whichever stage holds the request, and runs the cleaner and the replay service.

Admission and detokenize each run one.
"""

import logging
from functools import partial

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import timed_out
from ...schemas.subjects import address_of
from ...schemas.work import RequestHeader
from ..broker.background import keep_running
from ..broker.partitions import TenantPartitions
from ..broker.work_queue import Delivery, Disposition, WorkQueue
from ..observability.logging import about
from ..requests.replay_service import ReplayService
from ..storage.cleaner import Cleaner
from .base import Context
from .heartbeats import workers_now

log = logging.getLogger(__name__)

_CAPACITY = 32
_UPGRADE_CHECK_S = 1.0
# A worker that misses a call may only be restarting or busy.
_CALLS_UNTIL_GONE = 10


class Reaper:
    def __init__(self, context: Context) -> None:
        self._context, self._request_log, self._out = context, context.request_log, context.streams.out
        self._partitions = TenantPartitions(context.streams.cancels)

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        lease_s = self._context.startup.settings.lease
        async with anyio.create_task_group() as tasks:
            await tasks.start(WorkQueue(self._partitions, self._cancel, capacity=_CAPACITY, lease_s=lease_s).serve)
            sweep = partial(self._context.timers.sweep_forever, self._is_live, self._expire)
            tasks.start_soon(keep_running, sweep, "checking deadlines")
            tasks.start_soon(
                Cleaner(self._context.streams, self._context.name).serve, self._until_admission_is_upgraded
            )
            await tasks.start(ReplayService(self._context.streams).serve)
            task_status.started()

    async def _until_admission_is_upgraded(self) -> None:
        """Release 1's admission knows a used id only by its log, so it would run a retry again once that is deleted."""
        calls_left, has_warned = 1, False
        while True:
            workers = await workers_now(self._context.streams.connection)
            if any(each.stage == "admission" and each.version is None for each in workers):
                if not has_warned:
                    log.warning("release 1's admission still runs, so no storage is reclaimed until it is replaced")
                calls_left, has_warned = _CALLS_UNTIL_GONE, True
            elif any(each.worker == self._context.name for each in workers):  # Otherwise the call was not heard.
                calls_left -= 1
            if not calls_left:
                return
            await anyio.sleep(_UPGRADE_CHECK_S)

    async def _cancel(self, delivery: Delivery) -> Disposition:
        if address := address_of(delivery.subject):
            await self._request_log.cancel(*address)
        else:
            self._partitions.report_illegal(delivery.subject)
        return Disposition.ACK

    async def _is_live(self, header: RequestHeader) -> bool:
        return (await self._request_log.peek(header, "reaper")).is_live

    async def _expire(self, header: RequestHeader) -> None:
        if not (await self._request_log.peek(header, "reaper")).has_log:
            return  # The request may have ended long ago. If not, the worker that takes its work item will end it.
        accepted = await self._out.last(self._out.subject(header.tenant, header.id))
        with about(header):
            await self._request_log.end(header, "reaper", timed_out("decode" if accepted else "compile"))
