from typing import get_args

import pytest

from headrace.pipeline.cli.dashboard import dashboard
from headrace.pipeline.observability.alarms import AlarmName, alarm, diagnosed
from headrace.pipeline.workers.control import _within
from headrace.schemas.status import Status, TopologyStatus, WorkerStatus
from support import ROOT

STALLED = (alarm("worker_stalled", "Stalled."),)


def worker(stage, **fields):
    return WorkerStatus(worker=stage, stage=stage, pid=1, host="h", **fields)


def status_with(*decoders, ranks=1):
    workers = (*map(worker, ("admission", "compile")), *decoders, worker("detokenize"))
    topology = TopologyStatus(data_parallel_size=ranks, tensor_parallel_size=1, world_size=ranks)
    names = {"model": "m", "reasoning_parser": "none", "tool_call_parser": "none"}
    return diagnosed(Status(**names, max_model_len=9, topology=topology, workers=workers, queues={}, storage={}))


@pytest.mark.parametrize(
    ("decoders", "ranks", "healthy", "alarms"),
    [
        ([{}], 1, True, []),
        ([], 2, False, ["stage_missing"]),
        ([{"alarms": STALLED}], 1, False, ["worker_stalled"]),
        ([{"alarms": STALLED}, {"alarms": STALLED}], 1, False, ["worker_stalled"]),
        ([{"alarms": STALLED}, {}], 1, True, ["worker_stalled"]),
        ([{"rank": 1}], 2, True, ["rank_missing"]),
        ([{"rank": 0}, {"rank": 1}], 2, True, []),
    ],
)
def test_a_deployment_is_healthy_while_each_stage_has_a_worker_that_can_serve(decoders, ranks, healthy, alarms):
    status = status_with(*(worker("decode", **fields) for fields in decoders), ranks=ranks)
    assert (status.healthy, [each.name for each in status.alarms]) == (healthy, alarms)
    assert all(each.blocking is not healthy for each in status.alarms)


def test_the_dashboard_says_why_the_deployment_is_not_healthy(capsys):
    with dashboard(live=False) as draw:
        draw(status_with())
    out = capsys.readouterr().out
    assert "NOT HEALTHY" in out
    assert "stage_missing: No decode stage is running." in out


def test_a_status_of_thousands_of_workers_fits_a_message_and_keeps_every_stage():
    data = _within(2**20, status_with(*[worker("decode")] * 20_000))
    assert len(data) <= 2**20
    assert len({each.stage for each in Status.model_validate_json(data).workers}) == 4


def test_every_alarm_has_a_row_in_the_operations_page():
    page = (ROOT / "docs" / "operations.md").read_text()
    assert [name for name in get_args(AlarmName) if f"\n| `{name}` |" not in page] == []
