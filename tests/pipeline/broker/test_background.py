"""An error in a background task ends no stage, unless only a restart or the operator can help."""

import anyio
import pytest

from headrace.pipeline.broker import background, work_queue
from headrace.pipeline.broker.connection import ApiError
from headrace.pipeline.broker.consumers import Consumers
from headrace.pipeline.broker.partitions import StagePartitions
from headrace.pipeline.broker.repair import Repair
from headrace.pipeline.broker.work_queue import Disposition, WorkQueue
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
