"""`ControlService` on a real broker, in front of workers that do nothing."""

import json
import re
import secrets
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest
from nats.micro.service import ServiceInfo, ServicePing, ServiceStats

from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.config.deployment import GatewayView
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.observability.metrics import DROPPED
from headrace.pipeline.startup import start_up
from headrace.pipeline.workers import control, heartbeats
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
    monkeypatch.setattr(heartbeats, "_SILENCE_S", 30)


@asynccontextmanager
async def worker(cluster, stage, name):
    where = {"nats_url": cluster.url, "prefix": cluster.prefix, "nats_service_prefix": f"$SRV_{cluster.prefix}"}
    settings = Settings(storage_size="16MiB", **where, **FLAGS)
    async with connect(settings.auth, settings.subjects, name=name, wait_s=30) as connection:
        streams, startup = Streams(connection), start_up(settings)
        await (deployment := GatewayView(streams, startup)).join()
        idle = Idle(SimpleNamespace(startup=startup, streams=streams, request_log=None, name=name))
        idle.counts.add(1, None)
        idle.counts.add(3, "timeout")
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
    status = WorkerStatus(worker=name, stage="admission", pid=1, host="h", version="1.0.0")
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
    async with worker(cluster, "admission", "b"), wire_to(cluster) as wire:
        await announce(wire, "a")
        assert await workers_become(wire, "a", "b")
        monkeypatch.setattr(heartbeats, "_SILENCE_S", 0.2)
        assert await workers_become(wire, "b")


async def test_a_worker_leaves_alone_a_request_that_another_is_answering(cluster, monkeypatch):
    monkeypatch.setattr(control, "_STAGGER_S", 0)
    released, sleep = anyio.Event(), anyio.sleep

    async def wait_for_turn(seconds):
        await (sleep(seconds) if seconds else released.wait())

    monkeypatch.setattr(control, "anyio", SimpleNamespace(**vars(anyio) | {"sleep": wait_for_turn}))
    async with worker(cluster, "admission", "b"), wire_to(cluster) as wire:
        claims = await wire.client.subscribe(f"{wire.prefix}.roll.answering")
        for reply in ("_INBOX.taken", "_INBOX.open"):
            await wire.client.publish(f"{wire.prefix}.control.status", reply=reply)
        await wire.control("world_size")  # A round trip through the worker, which now holds both requests.
        await wire.client.publish(f"{wire.prefix}.roll.answering", b"_INBOX.taken")
        await wire.control("world_size")
        released.set()
        assert [(await claims.next_msg(60)).data for _ in range(2)] == [b"_INBOX.taken", b"_INBOX.open"]


async def test_a_stream_that_fails_and_messages_that_cannot_be_read_end_no_stage(cluster):
    async with worker(cluster, "admission", "a"), wire_to(cluster) as wire:
        dropped = DROPPED.labels("discovery")._value.get()
        for subject in ("here", "answering"):
            await wire.client.publish(f"{wire.prefix}.roll.{subject}", b"\xff")
        await wire.client.jetstream().delete_stream(f"{wire.prefix.upper()}_WORK")
        status = await wire.control("status")
        assert (status["healthy"], status["alarms"][0]["name"]) == (False, "jetstream_unavailable")
        assert DROPPED.labels("discovery")._value.get() == dropped + 1
        assert await workers_become(wire, "a")


async def test_a_listener_knows_the_workers_from_their_heartbeats_and_calls_nobody(cluster):
    async with worker(cluster, "admission", "a"), wire_to(cluster) as wire:
        beats = await wire.client.subscribe(f"{wire.prefix}.roll.here")
        calls = await wire.client.subscribe(f"{wire.prefix}.roll.call")
        await wire.client.flush()
        async with worker(cluster, "gateway", "b"):
            await calls.next_msg(60)  # The newcomer's own, as it starts.
            assert await workers_become(wire, "a", "b")
        assert await workers_become(wire, "a")
        assert calls.pending_msgs == 0
        while not (beat := json.loads((await beats.next_msg(60)).data)).get("leaving"):
            pass
        assert beat["worker"] == "b"


async def test_a_worker_of_release_1_is_listed_for_as_long_as_it_answers_calls(cluster, monkeypatch):
    async with wire_to(cluster) as wire:

        async def answer(_):
            status = WorkerStatus(worker="old", stage="decode", pid=1, host="h")
            await wire.client.publish(f"{wire.prefix}.roll.here", status.encode())

        old = await wire.client.subscribe(f"{wire.prefix}.roll.call", cb=answer)
        await wire.client.flush()
        async with worker(cluster, "admission", "a"):
            assert await workers_become(wire, "a", "old")
            await old.unsubscribe()
            monkeypatch.setattr(heartbeats, "_SILENCE_S", 0.6)
            assert await workers_become(wire, "a")
            await wire.client.subscribe(f"{wire.prefix}.roll.call", cb=answer)
            assert await workers_become(wire, "a", "old")


async def test_a_worker_answers_service_discovery_by_verb_name_and_id(cluster):
    async with worker(cluster, "decode", "a"), wire_to(cluster) as wire:
        answers = {}
        for verb in ("PING", "INFO", "STATS"):
            for target in ("", ".headrace-decode", ".headrace-decode.a"):
                reply = await wire.client.request(f"$SRV_{cluster.prefix}.{verb}{target}", timeout=60)
                answers[verb] = answer = json.loads(reply.data)
                assert answer["type"] == f"io.nats.micro.v1.{verb.lower()}_response"
                assert (answer["name"], answer["id"], answer["metadata"]["prefix"]) == (
                    "headrace-decode",
                    "a",
                    wire.prefix,
                )
                assert re.fullmatch(r"\d+\.\d+\.\d+", answer["version"])
    # nats-py's own classes read the answers, as a client of any service would.
    assert ServicePing.from_dict(answers["PING"]).id == "a"
    assert ServiceInfo.from_dict(answers["INFO"]).endpoints[0].subject == f"{wire.prefix}.work.decode.>"
    (endpoint,) = ServiceStats.from_dict(answers["STATS"]).endpoints
    assert (endpoint.num_requests, endpoint.num_errors, endpoint.last_error) == (2, 1, "timeout")
    assert (endpoint.average_processing_time, endpoint.data["requests"]) == (2 * 10**9, 7)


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
