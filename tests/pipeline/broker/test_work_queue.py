"""A queue's consumers come and go with its tenants, and what cannot be parsed leaves it."""

from contextlib import asynccontextmanager

import anyio
import pytest
from prometheus_client import REGISTRY

from headrace.pipeline.broker import consumers, layout, work_queue
from headrace.pipeline.broker.partitions import StagePartitions
from headrace.pipeline.broker.work_queue import Disposition, WorkQueue
from headrace.schemas.work import WorkItem
from support.streams import streams_on
from support.wire import eventually


@pytest.fixture(autouse=True)
def _scan_often(monkeypatch):
    monkeypatch.setattr(work_queue, "_SCAN_INTERVAL_S", 0.02)


@asynccontextmanager
async def serving(streams, handle):
    async with anyio.create_task_group() as tasks:
        await tasks.start(WorkQueue(StagePartitions(streams.work, "decode"), handle, capacity=8, lease_s=60).serve)
        yield
        tasks.cancel_scope.cancel()


async def enqueue(streams, tenant):
    return await streams.work.add(streams.connection.subjects.work("decode", None, 1, tenant), tenant.encode())


async def until_state(streams, **wanted):
    async def is_reached():
        return wanted.items() <= (await streams.work.info())["state"].items()

    await eventually(is_reached, wanted)


@pytest.mark.parametrize("limits", [{"_IDLE_S": 0.05}, {"_IDLE_S": 3600, "_MANY": 1, "_IDLE_AMONG_MANY_S": 0.05}])
async def test_an_idle_tenant_has_no_consumer_and_is_served_when_it_returns(broker_url, monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(consumers, name, value)
    handled = []

    async def handle(delivery):
        handled.append(delivery.data)
        return await anyio.sleep_forever() if delivery.data == b"busy" else Disposition.ACK

    async with streams_on(broker_url) as streams, serving(streams, handle):
        for tenant in ("busy", "idle", "idle"):
            await enqueue(streams, tenant)
            await until_state(streams, messages=1, consumer_count=1)
    assert handled == [b"busy", b"idle", b"idle"]


async def test_a_tenant_that_keeps_returning_keeps_its_consumer(broker_url, monkeypatch):
    monkeypatch.setattr(consumers, "_IDLE_S", 0.05)

    async def ack(_):
        return Disposition.ACK

    async with streams_on(broker_url) as streams, serving(streams, ack):
        for tenant, kept in [("regular", 0)] * 3 + [("regular", 1), ("other", 1), ("third", 1)]:
            await enqueue(streams, tenant)
            await until_state(streams, messages=0, consumer_count=kept)
        (info,) = (await streams.connection.api(f"CONSUMER.LIST.{streams.work.name}"))["consumers"]
        assert info["config"]["filter_subject"].endswith(".regular")


async def test_more_tenants_are_served_than_the_broker_allows_consumers(broker_url, monkeypatch):
    monkeypatch.setattr(layout, "_MAX_CONSUMERS", 3)
    monkeypatch.setattr(consumers, "_IDLE_S", 3600)
    monkeypatch.setattr(consumers, "_IDLE_AT_THE_LIMIT_S", 0.02)

    async def ack(_):
        return Disposition.ACK

    async with streams_on(broker_url) as streams, serving(streams, ack):
        for number in range(10):
            await enqueue(streams, f"t{number}")
        await until_state(streams, messages=0)


@pytest.mark.parametrize("backlog_class", [0, 1])
async def test_a_tenant_whose_requests_rest_does_not_wait_behind_another_s_backlog(broker_url, backlog_class):
    handled, resting, one_at_a_time = [], anyio.Semaphore(0), anyio.Lock()

    async def handle(delivery):
        handled.append(delivery.data)
        if delivery.data == b"streams":
            with queue.resting(delivery):
                resting.release()
                await anyio.sleep_forever()
        await is_open.wait()
        async with one_at_a_time:
            await streams.work.info()
        return Disposition.ACK

    async with streams_on(broker_url) as streams, anyio.create_task_group() as tasks:
        partitions, is_open = StagePartitions(streams.work, "decode"), anyio.Event()
        queue = WorkQueue(partitions, handle, capacity=99, lease_s=60, room_for=lambda _, active: 4 - active.total())
        await tasks.start(queue.serve)
        for _ in range(6):
            await enqueue(streams, "streams")
            await resting.acquire()
        for _ in range(60):
            await streams.work.add(streams.connection.subjects.work("decode", None, backlog_class, "bulk"), b"bulk")
        await enqueue(streams, "streams")
        await streams.work.info()  # The notification arrives before this answer.
        is_open.set()
        await resting.acquire()
        assert handled.count(b"bulk") < 30
        tasks.cancel_scope.cancel()


async def test_an_item_that_cannot_be_parsed_is_set_aside_logged_and_counted(broker_url, caplog):
    def counted():
        return REGISTRY.get_sample_value("headrace_set_aside_messages_total", {"stream": "work"}) or 0

    async def parse(delivery):
        WorkItem.model_validate_json(delivery.data)

    before = counted()
    async with streams_on(broker_url) as streams, serving(streams, parse):
        seq = await enqueue(streams, "garbage")
        await until_state(streams, messages=0)
        assert (await streams.jobs.last(streams.connection.subjects.set_aside("work", seq))).data == b"garbage"
    assert counted() == before + 1
    assert f"set aside message {seq} of {streams.work.name}" in caplog.text


async def test_a_partition_that_may_not_be_pulled_holds_up_no_other_and_is_not_forgotten(broker_url, monkeypatch):
    monkeypatch.setattr(work_queue, "_SCAN_INTERVAL_S", 3600)
    handled = []

    async def handle(delivery):
        handled.append(delivery.data)
        return Disposition.ACK

    async with streams_on(broker_url) as streams, anyio.create_task_group() as tasks:
        await streams.work.add(streams.connection.subjects.work("decode", None, 0, "urgent"), b"urgent")
        await enqueue(streams, "other")
        options = {"capacity": 8, "lease_s": 3600, "may_pull": lambda each: each.tenant == "other" or bool(handled)}
        await tasks.start(WorkQueue(StagePartitions(streams.work, "decode"), handle, **options).serve)
        await until_state(streams, messages=0)
        tasks.cancel_scope.cancel()
    assert handled == [b"other", b"urgent"]
