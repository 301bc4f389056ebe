"""A message that its consumer no longer delivers is served all the same, and one that a worker holds is left alone."""

from contextlib import asynccontextmanager

import anyio
import pytest

from headrace.pipeline.broker import work_queue
from headrace.pipeline.broker.connection import Answer
from headrace.pipeline.broker.consumers import Consumers
from headrace.pipeline.broker.partitions import StagePartitions
from headrace.pipeline.broker.repair import Repair
from headrace.pipeline.broker.work_queue import Disposition, WorkQueue
from support import ROOT
from support.broker import Broker
from support.streams import streams_on
from support.wire import PATIENCE_S, eventually

LEASE_S = 0.4
REPLACED = "replacing its consumer"


@pytest.fixture(autouse=True)
def _scan_often(monkeypatch):
    monkeypatch.setattr(work_queue, "_SCAN_INTERVAL_S", 0.02)


@asynccontextmanager
async def serving(streams, handle, lease_s=LEASE_S, **options):
    queue = WorkQueue(StagePartitions(streams.work, "decode"), handle, capacity=8, lease_s=lease_s, **options)
    with anyio.fail_after(PATIENCE_S):
        async with anyio.create_task_group() as tasks:
            await tasks.start(queue.serve)
            yield
            tasks.cancel_scope.cancel()


async def enqueue(streams, data):
    return await streams.work.add(streams.connection.subjects.work("decode", None, 1, "t"), data)


@pytest.fixture
def watches(monkeypatch):
    """What each finished watch of the ack subjects has found."""
    found, watch = [], Repair._without_a_lease

    async def watch_and_note(*arguments):
        found.append(await watch(*arguments))
        return found[-1]

    monkeypatch.setattr(Repair, "_without_a_lease", watch_and_note)
    return found


async def until_watched(watches, times):
    async def is_done():
        return len(watches) >= times

    await eventually(is_done, "a suspect to be watched")


def losing_once(streams, served):
    """A handler after which the broker counts the message `lost` as leased for an hour."""
    seen = set()

    async def handle(delivery):
        if delivery.data == b"long":
            await anyio.sleep_forever()
        if delivery.data == b"lost" and delivery.seq not in seen:
            seen.add(delivery.seq)
            await streams.connection.publish(delivery.reply, b'-NAK {"delay": %d}' % (3600 * 10**9))
            return Disposition.NO_REPLY
        if delivery.data == b"lost":
            served.set()
        return Disposition.ACK

    return handle


async def test_a_message_that_is_never_redelivered_is_served_while_its_partition_is_busy(broker_url, caplog):
    served = anyio.Event()
    async with streams_on(broker_url) as streams, serving(streams, losing_once(streams, served)):
        await enqueue(streams, b"lost")
        await enqueue(streams, b"long")
        while not served.is_set():
            await enqueue(streams, b"short")
            await anyio.sleep(0.02)
    assert f"the broker does not deliver message 1 of {streams.work.name}" in caplog.text


async def test_a_repair_goes_on_after_the_empty_description_of_a_consumer(broker_url, monkeypatch, caplog):
    served, empty = anyio.Event(), [Answer(b'{"type":"io.nats.jetstream.api.v1.consumer_info_response"}', False)]

    async def answer_empty_once(subject, *arguments, **options):
        return empty.pop() if empty and ".CONSUMER.INFO." in subject else await request(subject, *arguments, **options)

    async with streams_on(broker_url) as streams, serving(streams, losing_once(streams, served)):
        request = streams.connection.request
        monkeypatch.setattr(streams.connection, "request", answer_empty_once)
        await enqueue(streams, b"lost")
        await served.wait()
    assert not empty
    assert "failed" not in caplog.text


async def test_a_message_that_the_consumer_has_forgotten_is_served_without_waiting_for_a_lease(broker_url, monkeypatch):
    api, deliveries, served = Consumers._api, [], anyio.Event()

    async def deliver_once_at_first(self, verb, partition, body=None):
        if body and not deliveries:
            body["config"]["max_deliver"] = 1
        return await api(self, verb, partition, body)

    async def handle(delivery):
        deliveries.append(delivery.seq)
        if len(deliveries) == 1:
            return Disposition.NAK
        served.set()
        return Disposition.ACK

    monkeypatch.setattr(Consumers, "_api", deliver_once_at_first)
    async with streams_on(broker_url) as streams, serving(streams, handle, lease_s=3600):
        await enqueue(streams, b"forgotten")
        await served.wait()
    assert deliveries == [1, 1]


async def test_a_message_that_another_worker_holds_is_left_alone(broker_url, watches, caplog):
    async def hold(_):
        await anyio.sleep_forever()

    async with streams_on(broker_url) as streams, serving(streams, hold, 2), serving(streams, hold, 2):
        await enqueue(streams, b"long")
        await until_watched(watches, 2)
    assert not any(watches)
    assert REPLACED not in caplog.text


async def test_a_message_that_waits_for_a_full_worker_is_left_alone(broker_url, monkeypatch, watches):
    is_full, watch = False, Repair._without_a_lease

    async def fill_up_and_watch(*arguments):
        nonlocal is_full
        is_full = True
        return await watch(*arguments)

    monkeypatch.setattr(Repair, "_without_a_lease", fill_up_and_watch)
    async with (
        streams_on(broker_url) as streams,
        serving(streams, losing_once(streams, anyio.Event()), accepts_work=lambda: not is_full),
    ):
        await enqueue(streams, b"lost")
        await until_watched(watches, 1)
    assert watches == [set()]


async def test_a_worker_that_may_not_listen_to_acks_does_not_take_that_for_silence(tmp_path, watches, caplog):
    user = {"user": "stage", "password": "secret", "permissions": {"subscribe": {"deny": ["$JS.ACK.>"]}}}
    with Broker(tmp_path, {"authorization": {"users": [user]}}) as broker:
        url = broker.url.replace("//", "//stage:secret@")
        async with streams_on(url) as streams, serving(streams, losing_once(streams, anyio.Event())):
            await enqueue(streams, b"lost")
            await until_watched(watches, 1)
    assert not any(watches)
    assert "let this user subscribe to $JS.ACK.>" in caplog.text


async def test_the_example_s_permissions_allow_a_repair(tmp_path):
    passwords = "".join(f"{user}_PASSWORD: secret\n" for user in ("STAGE", "ALICE", "BOB"))
    with Broker(tmp_path, passwords + (ROOT / "examples/permissions.conf").read_text()) as broker:
        url, served = broker.url.replace("//", "//stage:secret@"), anyio.Event()
        async with streams_on(url, prefix="llm") as streams, serving(streams, losing_once(streams, served)):
            await enqueue(streams, b"lost")
            await served.wait()
