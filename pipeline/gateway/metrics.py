"""The whole cluster's metrics as one page, each series labelled with its stage and worker."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import get_args

import anyio
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ...schemas.errors import Stage
from ...schemas.status import Alarm, Status
from ..broker.connection import Connection, Msg
from ..observability.alarms import AlarmName
from ..observability.metrics import ALARMS, OF_THE_DEPLOYMENT, QUEUE_DEPTH, STORAGE_USE, WORKERS

Pages = dict[tuple[str, str], bytes]
"""Prometheus text, by stage and worker."""

_ANSWER_S = 1.0


def deployment_gauges(status: Status | None, alarms: Iterable[Alarm]) -> bytes:
    """One that cannot be known is left out, because a zero would scale a stage down."""
    raised = {(each.name, each.blocking) for each in alarms}
    for name, blocking in product(get_args(AlarmName), (True, False)):
        ALARMS.labels(name, str(blocking).lower()).set((name, blocking) in raised)
    for gauge in (QUEUE_DEPTH, STORAGE_USE, WORKERS):
        gauge.clear()
    if status:
        _set_gauges(status)
    return generate_latest(OF_THE_DEPLOYMENT)


def _set_gauges(status: Status) -> None:
    workers = Counter(each.stage for each in status.workers)
    for stage in (*get_args(Stage), "gateway"):
        WORKERS.labels(stage).set(workers[stage])
    for stage, depth in status.queues.items():
        QUEUE_DEPTH.labels(stage).set(depth)
    for stream, use in status.storage.items():
        if use.max_bytes > 0:
            STORAGE_USE.labels(stream).set(use.bytes / use.max_bytes)


async def gather(connection: Connection, workers: Collection[str]) -> Pages:
    """Ask every worker for its metrics, and wait until `workers` have answered or a second has passed."""
    pages: Pages = {}
    awaited, all_answered, inbox = set(workers), anyio.Event(), connection.new_inbox()

    async def collect(message: Msg) -> None:
        headers = message.headers or {}
        if (worker := headers.get("Headrace-Worker")) and (stage := headers.get("Headrace-Stage")):
            pages[stage, worker] = message.data
            awaited.discard(worker)
            if not awaited:
                all_answered.set()

    async with connection.subscribe(inbox, collect):
        await connection.publish(connection.subjects.discovery("metrics"), reply=inbox)
        with anyio.move_on_after(_ANSWER_S):
            await all_answered.wait()
    return pages


def merge(pages: Mapping[tuple[str, str], bytes]) -> bytes:
    # A family may be declared once only, so pages cannot simply be joined.
    families: dict[str, Metric] = {}
    for (stage, worker), page in sorted(pages.items()):
        for family in text_string_to_metric_families(page.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, {"stage": stage, "worker": worker} | sample.labels, sample.value)
    return generate_latest(_Families(families.values()))


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
