"""An error in a background task ends no stage, unless only a restart or the operator can help."""

import anyio
import pytest

from headrace.pipeline.broker import background, work_queue
from headrace.pipeline.broker.connection import ApiError
from headrace.pipeline.broker.consumers import Consumers
from headrace.pipeline.broker.partitions import StagePartitions, TenantPartitions
from headrace.pipeline.broker.repair import Repair
from headrace.pipeline.broker.work_queue import Disposition, WorkQueue
from headrace.pipeline.storage import census
from headrace.schemas.errors import SetupError, leaves_of
from support.streams import streams_on
from support.wire import PATIENCE_S


@pytest.fixture(autouse=True)
def _repeat_often(monkeypatch):
    monkeypatch.setattr(work_queue, "_SCAN_INTERVAL_S", 0.02)
    monkeypatch.setattr(background, "_PAUSE_S", 0.01)


@pytest.mark.parametrize(
    ("owner", "name"), [(StagePartitions, "scan"), (Repair, "check"), (Consumers, "delete_idle"), (Consumers, "ensure")]
)
async def test_a_queue_goes_on_after_an_error_in_one_of_its_tasks(broker_url, monkeypatch, caplog, owner, name):
    original, errors = getattr(owner, name), [KeyError("created"), ApiError(10051, "no such file")]
    called_again, served = anyio.Event(), anyio.Event()

    async def fail_at_first(*arguments):
        if errors:
            raise errors.pop()
        called_again.set()
        return await original(*arguments)

    async def handle(_):
        await called_again.wait()
        served.set()
        return Disposition.ACK

    monkeypatch.setattr(owner, name, fail_at_first)
    async with streams_on(broker_url) as streams, anyio.create_task_group() as tasks:
        await tasks.start(WorkQueue(StagePartitions(streams.work, "decode"), handle, capacity=8, lease_s=60).serve)
        await streams.work.add(streams.connection.subjects.work("decode", None, 1, "t"), b"")
        with anyio.fail_after(PATIENCE_S):
            await served.wait()
        tasks.cancel_scope.cancel()
    assert caplog.text.count("failed, and starts again") == 2
    assert "KeyError: 'created'" in caplog.text


@pytest.mark.parametrize(("owner", "name"), [(StagePartitions, "scan"), (Consumers, "ensure")])
async def test_a_queue_that_cannot_take_work_does_not_go_on_for_ever(broker_url, monkeypatch, caplog, owner, name):
    async def fail(*_):
        raise KeyError(name)

    monkeypatch.setattr(owner, name, fail)
    async with streams_on(broker_url) as streams:
        await streams.work.add(streams.connection.subjects.work("decode", None, 1, "t"), b"")
        with anyio.fail_after(PATIENCE_S), pytest.RaisesGroup(KeyError):
            await WorkQueue(StagePartitions(streams.work, "decode"), None, capacity=8, lease_s=60).serve()
    assert caplog.text.count("failed, and starts again") == 4


@pytest.mark.parametrize(("keep", "counted_s"), [(background.keep_running, 60), (background.keep_running_or_exit, 0)])
async def test_failures_end_no_stage_if_they_are_rare_or_it_can_do_without_the_task(monkeypatch, keep, counted_s):
    monkeypatch.setattr(background, "_COUNTED_S", counted_s)
    errors = [KeyError()] * 10

    async def fail_at_first():
        if errors:
            raise errors.pop()

    await keep(fail_at_first, "checking")
    assert not errors


def fail_once(monkeypatch, owner, name):
    async def fail():
        monkeypatch.setattr(owner, name, original)
        raise ApiError(10051, "no such file")

    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, fail)


async def test_a_deep_queue_is_listed_again_after_its_listing_failed(broker_url, monkeypatch):
    monkeypatch.setattr(TenantPartitions, "_SHALLOW_MESSAGES", 1)
    async with streams_on(broker_url) as streams:
        for tenant in "abc":
            await streams.requests.add(streams.requests.subject(tenant, "id"), b"")
        fail_once(monkeypatch, partitions := TenantPartitions(streams.requests), "_list")
        with pytest.raises(ApiError):
            await partitions.scan()
        assert {partition.tenant for partition in await partitions.scan()} == set("abc")


async def test_the_tenants_bytes_are_counted_again_after_an_error(broker_url, monkeypatch):
    monkeypatch.setattr(census, "_WAIT_S", PATIENCE_S)
    async with streams_on(broker_url) as streams, anyio.create_task_group() as tasks:
        await streams.out.add(streams.out.subject("t", "id"), b"text")
        total = (await streams.out.info())["state"]["bytes"]
        fail_once(monkeypatch, streams.out, "info")
        tasks.start_soon((counted := census.Census(streams.out)).serve)
        assert await counted.held_by("t", total) == pytest.approx(total)
        tasks.cancel_scope.cancel()


async def test_a_missing_stream_ends_the_queue_so_that_a_restart_creates_it(broker_url):
    async with streams_on(broker_url) as streams:
        queue = WorkQueue(StagePartitions(streams.work, "decode"), None, capacity=8, lease_s=60)
        await streams.work.api("DELETE")
        with anyio.fail_after(PATIENCE_S), pytest.RaisesGroup(pytest.RaisesExc(ApiError, match="10059")):
            await queue.serve()


async def test_a_wrong_set_up_is_not_tried_again_even_among_other_errors():
    async def fail():
        raise ExceptionGroup("tasks", [KeyError(), ExceptionGroup("more tasks", [SetupError("another model")])])

    with anyio.fail_after(PATIENCE_S), pytest.raises(ExceptionGroup) as raised:
        await background.keep_running(fail, "checking")
    assert [type(each) for each in leaves_of(raised.value)] == [KeyError, SetupError]
