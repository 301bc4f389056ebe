"""What can be wrong with a deployment, and whether a new request would still be served. No I/O.

A message names no host, tenant or request, because `/health` needs no key.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, get_args

from ...schemas.errors import Stage
from ...schemas.status import Alarm, Status, WorkerStatus

AlarmName = Literal[
    "broker_unreachable",
    "jetstream_unavailable",
    "stage_missing",
    "rank_missing",
    "worker_stalled",
    "worker_draining",
    "storage_full",
    "writes_failing",
]


def alarm(name: AlarmName, message: str, *, blocking: bool = True) -> Alarm:
    return Alarm(name=name, message=message, blocking=blocking)


def stage_missing(stage: str) -> Alarm:
    return alarm("stage_missing", f"No {stage} stage is running.")


def why_unhealthy(alarms: Iterable[Alarm]) -> str:
    """Empty if a new request would be served."""
    return " ".join(each.message for each in alarms if each.blocking)


def diagnosed(status: Status, found: Iterable[Alarm] = ()) -> Status:
    """The status with `healthy` and `alarms` filled in. `found` are alarms that the status itself does not show."""
    alarms = [*found, *_of_ranks(status)]
    for stage in get_args(Stage):
        alarms += _of_stage(stage, [worker for worker in status.workers if worker.stage == stage])
    distinct = sorted(dict.fromkeys(alarms), key=lambda each: not each.blocking)
    return status.model_copy(update={"healthy": not why_unhealthy(distinct), "alarms": tuple(distinct)})


def _of_stage(stage: str, workers: list[WorkerStatus]) -> Iterator[Alarm]:
    """A worker's alarm blocks the deployment only if no worker of its stage can serve."""
    if not workers:
        yield stage_missing(stage)
    is_served = any(not why_unhealthy(worker.alarms or ()) for worker in workers)
    for worker in workers:
        for each in worker.alarms or ():
            yield each.model_copy(update={"blocking": each.blocking and not is_served})


def _of_ranks(status: Status) -> Iterator[Alarm]:
    size, ranks = status.topology.data_parallel_size, {each.rank for each in status.workers if each.stage == "decode"}
    if size > 1 and ranks and (missing := [rank for rank in range(size) if rank not in ranks]):
        message = f"{len(missing)} of {size} ranks have no decode worker, the first being rank {missing[0]}."
        yield alarm("rank_missing", message, blocking=False)
