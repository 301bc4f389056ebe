"""Carries out cancels and timeouts, wherever the request is. Admission and detokenize each run one."""

import logging

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import Stage
from ...schemas.subjects import address_of
from ...schemas.work import RequestHeader
from ..broker.partitions import TenantLanes
from ..broker.work_queue import Delivery, Outcome, WorkQueue
from ..observability.logging import about
from ..observability.metrics import DROPPED
from ..requests.log import timed_out
from .base import Context

log = logging.getLogger(__name__)

_CAPACITY = 32


class Reaper:
    def __init__(self, context: Context) -> None:
        self._context, self._request_log, self._streams = context, context.request_log, context.streams

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        lanes = TenantLanes(self._streams.cancels, "cancel", _drop)
        cancels = WorkQueue(lanes, self._cancel, capacity=_CAPACITY, lease_s=self._context.startup.settings.lease)
        async with anyio.create_task_group() as tasks:
            await tasks.start(cancels.serve)
            tasks.start_soon(self._context.timers.sweep_for_ever, self._request_log.is_open, self._expire)
            task_status.started()

    async def _cancel(self, delivery: Delivery) -> Outcome:
        if address := address_of(delivery.subject):
            await self._request_log.cancel(*address)
        else:
            _drop(delivery.subject)
        return Outcome.DONE

    async def _expire(self, ticket: RequestHeader) -> None:
        if await self._request_log.tail(ticket) is None:
            return  # It may have ended long ago. If not, it has a queue item, and whoever takes that ends it.
        accepted = await self._streams.out.last(
            self._streams.connection.subjects.stored("out", ticket.tenant, ticket.id)
        )
        stage: Stage = "decode" if accepted else "compile"
        with about(ticket):
            await self._request_log.end(ticket, timed_out(stage))


def _drop(subject: str) -> None:
    log.warning("dropped a cancel with an illegal tenant or id: %r", subject[:300])
    DROPPED.labels("cancel").inc()
