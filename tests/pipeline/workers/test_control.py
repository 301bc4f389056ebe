"""`ControlService` on a real broker, in front of workers that do nothing."""

import secrets
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.config.deployment import GatewayView
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.observability.metrics import DROPPED
from headrace.pipeline.startup import start_up
from headrace.pipeline.workers import control
from headrace.pipeline.workers.base import Worker
from headrace.schemas.status import DecodeLoad, WorkerStatus
from support.wire import eventually, wire_to

FLAGS = {"model": "m", "max_model_len": 64, "data_parallel_size": 3, "tensor_parallel_size": 2, "data_parallel_rank": 1}


class Idle(Worker):
    held = 7

    async def serve(self, *, task_status):
        raise NotImplementedError

    def load(self):
        return DecodeLoad(running=5)


@pytest.fixture
def cluster(broker_url):
    return SimpleNamespace(url=broker_url, prefix=f"t{secrets.token_hex(4)}")


@pytest.fixture(autouse=True)
def live_workers_never_time_out(monkeypatch):
    monkeypatch.setattr(control, "_DISCOVERY_TIMEOUT_S", 30)


@asynccontextmanager
async def worker(cluster, stage, name):
    settings = Settings(nats_url=cluster.url, prefix=cluster.prefix, storage_size="16MiB", **FLAGS)
    async with connect(settings.auth, settings.subjects, name=name, wait_s=30) as connection:
        streams, startup = Streams(connection), start_up(settings)
        await (deployment := GatewayView(streams, startup)).join()
        idle = Idle(SimpleNamespace(startup=startup, streams=streams, request_log=None, name=name))
        async with anyio.create_task_group() as tasks:
            await tasks.start(control.ControlService(idle, stage, deployment).serve)
            await connection.flush()
            yield
            tasks.cancel_scope.cancel()


async def workers_become(wire, *names):
    async def matches():
        return [each["worker"] for each in (await wire.control("status"))["workers"]] == list(names)

    return await eventually(matches, f"the workers {names}")


async def announce(wire, name):
    """As a worker that then freezes."""
    status = WorkerStatus(worker=name, stage="admission", pid=1, host="h")
    await wire.client.publish(f"{wire.prefix}.roll.here", status.encode())
    await wire.client.flush()


async def test_the_status_has_the_model_the_queues_and_each_live_worker(cluster):
    async with worker(cluster, "decode", "b"), wire_to(cluster) as wire:
        await wire.submit({"prompt": "waits"})
        async with worker(cluster, "compile", "a"):
            assert await workers_become(wire, "a", "b")
            status = await wire.control("status")
        assert await workers_become(wire, "b")
    assert (status["model"], status["max_model_len"]) == ("m", 64)
    assert status["topology"] == {"data_parallel_size": 3, "tensor_parallel_size": 2, "world_size": 6}
    assert status["queues"] == {"admission": 1, "compile": 0, "decode": 0, "detokenize": 0}
    compile, decode = status["workers"]
    assert (compile.get("rank"), compile.get("data_parallel_size")) == (None, None)
    assert (decode["rank"], decode["data_parallel_size"], decode["requests"], decode["load"]["running"]) == (1, 1, 7, 5)


async def test_a_frozen_worker_that_is_first_in_order_blocks_no_answer_and_is_dropped(cluster, monkeypatch):
    monkeypatch.setattr(control, "_DISCOVERY_TIMEOUT_S", 0.2)
    async with worker(cluster, "decode", "b"), wire_to(cluster) as wire:
        await announce(wire, "a")
        assert await workers_become(wire, "b")


async def test_a_worker_leaves_alone_a_request_that_another_is_answering(cluster, monkeypatch):
    monkeypatch.setattr(control, "_STAGGER_S", 0)
    released, sleep = anyio.Event(), anyio.sleep

    async def wait_for_turn(seconds):
        await (sleep(seconds) if seconds else released.wait())

    monkeypatch.setattr(control, "anyio", SimpleNamespace(**vars(anyio) | {"sleep": wait_for_turn}))
    async with worker(cluster, "decode", "b"), wire_to(cluster) as wire:
        claims = await wire.client.subscribe(f"{wire.prefix}.roll.answering")
        for reply in ("_INBOX.taken", "_INBOX.open"):
            await wire.client.publish(f"{wire.prefix}.control.status", reply=reply)
        await wire.control("world_size")  # A round trip through the worker, which now holds both requests.
        await wire.client.publish(f"{wire.prefix}.roll.answering", b"_INBOX.taken")
        await wire.control("world_size")
        released.set()
        assert [(await claims.next_msg(60)).data for _ in range(2)] == [b"_INBOX.taken", b"_INBOX.open"]


async def test_a_stream_that_fails_and_messages_that_cannot_be_read_end_no_stage(cluster):
    async with worker(cluster, "decode", "a"), wire_to(cluster) as wire:
        dropped = DROPPED.labels("discovery")._value.get()
        for subject in ("here", "answering"):
            await wire.client.publish(f"{wire.prefix}.roll.{subject}", b"\xff")
        await wire.client.jetstream().delete_stream(f"{wire.prefix.upper()}_WORK")
        status = await wire.control("status")
        assert (status["healthy"], status["alarms"][0]["name"]) == (False, "jetstream_unavailable")
        assert DROPPED.labels("discovery")._value.get() == dropped + 1
        assert await workers_become(wire, "a")


async def test_world_size_takes_nothing_or_include_dp(cluster):
    async with worker(cluster, "decode", "a"), wire_to(cluster) as wire:
        for body, size in ((b"", 6), ({"include_dp": None}, 6), ({"include_dp": True}, 6), ({"include_dp": False}, 2)):
            assert await wire.control("world_size", body) == {"world_size": size}
        for body in (b"{", b"[]", b"[" * 100_000, {"include_dp": 0}, {"other": True}):
            assert (await wire.control("world_size", body))["error"]["code"] == "invalid_request"


async def test_no_answer_goes_to_one_of_the_deployments_own_subjects(cluster):
    async with worker(cluster, "decode", "a"), wire_to(cluster) as wire:
        for subject in ("control.status", "control.world_size", "roll.metrics"):
            await wire.client.publish(f"{wire.prefix}.{subject}", reply=f"{wire.prefix}.requests.default.id")
        metrics = await wire.client.request(f"{wire.prefix}.roll.metrics", timeout=60)
        assert metrics.headers == {"Headrace-Worker": "a", "Headrace-Stage": "decode"}
        await wire.control("world_size")
        await wire.control("status")
        assert (await wire.control("status"))["queues"]["admission"] == 0
