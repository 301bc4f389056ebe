"""Ranks, pins, the deployment's record and replicas, with real stages."""

import select
import socket
import subprocess
import sys
from collections import Counter

import anyio
import pytest

from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import KINDS, Streams
from headrace.pipeline.config.deployment import initialize, join
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.pipeline.supervisor.cluster import _processes
from headrace.schemas.errors import SetupError
from support import faults
from support.broker import Broker, any_port, broker_cluster
from support.cluster import Cluster
from support.http import plain
from support.ranks import check_the_record_often, model_held_back
from support.tiny import build_checkpoint
from support.wire import eventually, wire_to

SHORT = {"prompt": "hello", "max_tokens": 20}


def deployment(url, model, **settings):
    return Cluster(url, model, load_model=faults.paced_model, keep_logs=True, **settings)


async def as_stage(act, cluster, **settings):
    """Do `join` or `initialize` in this process."""
    startup = start_up(Settings(**cluster.settings | settings))
    async with connect(startup.settings.auth, startup.settings.subjects, name="test") as connection:
        await act(Streams(connection), startup)


async def ranks_that_ran(wire, bodies):
    ranks = {worker["worker"]: worker.get("rank") for worker in (await wire.control("status"))["workers"]}
    ran = []
    for id in [await wire.submit(body) for body in bodies]:
        assert (await wire.answer(id)).ending["finish_reason"] == "length"
        (claim,) = [record for record in await wire.stored("tokens", id) if record["type"] == "claim"]
        ran.append(ranks[claim["owner"].partition(".")[0]])
    return ran


@pytest.fixture(scope="module")
def two_ranks(broker_url, tiny_model):
    with deployment(broker_url, tiny_model, data_parallel_size=2, max_num_seqs=2) as cluster:
        ranks = [cluster.launch("decode", data_parallel_rank=rank) for rank in (0, 1)]
        cluster.gateway = cluster.start_all("admission", "detokenize", "gateway")["gateway"]
        for rank in ranks:
            rank.wait_ready()
        yield cluster


async def test_both_ranks_get_work_and_pins_hold(two_ranks):
    async with wire_to(two_ranks) as wire:
        assert set(await ranks_that_ran(wire, [SHORT] * 16)) == {0, 1}
        pins = [1] * 6 + [0, 1, 0, 0]
        assert await ranks_that_ran(wire, [SHORT | {"data_parallel_rank": rank} for rank in pins]) == pins


async def test_world_size_is_the_declared_size_and_not_a_workers_own(two_ranks):
    async with wire_to(two_ranks) as wire, plain(two_ranks.gateway) as http:
        assert await wire.control("world_size") == (await http.get("/get_world_size")).json() == {"world_size": 2}
        assert await wire.control("world_size", {"include_dp": False}) == {"world_size": 1}
        assert (await http.get("/get_world_size?include_dp=false")).json() == {"world_size": 1}
        status = await wire.control("status")
    assert status["topology"] == {"data_parallel_size": 2, "tensor_parallel_size": 1, "world_size": 2}
    decodes = [worker for worker in status["workers"] if worker["stage"] == "decode"]
    assert [(worker["rank"], worker["data_parallel_size"]) for worker in decodes] == [(0, 1), (1, 1)]


@pytest.mark.parametrize("rank", [2, -1, 10**30])
async def test_a_rank_outside_the_deployment_is_an_invalid_request(two_ranks, rank):
    async with wire_to(two_ranks) as wire:
        ending = (await wire.ask(SHORT | {"data_parallel_rank": rank})).ending
    assert (ending["code"], ending["param"]) == ("invalid_request", "data_parallel_rank")


async def test_a_pin_waits_for_its_rank_and_a_worker_without_one_takes_none(broker_url, tiny_model):
    with deployment(broker_url, tiny_model, data_parallel_size=2) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            patient = await wire.submit(SHORT | {"data_parallel_rank": 0})
            hasty = await wire.submit(SHORT | {"data_parallel_rank": 1, "timeout_s": 0.5})
            assert await ranks_that_ran(wire, [SHORT]) == [None]
            assert (await wire.answer(hasty)).ending["code"] == "timeout"
            assert [event["type"] for event in await wire.stored("out", patient)] == ["accepted"]

            async def only_one_waits():
                return (await wire.control("status"))["queues"]["decode"] == 1

            await eventually(only_one_waits, "the request that timed out to leave the queue")
            cluster.start("decode", data_parallel_rank=0)
            assert (await wire.answer(patient)).ending["finish_reason"] == "length"


async def test_any_number_of_each_stage_serve_one_deployment_of_size_one(broker_url, tiny_model):
    stages = ("admission", "compile", "decode", "detokenize", "gateway")
    with deployment(broker_url, tiny_model) as cluster:
        gateway = cluster.start_all(*stages * 2)["gateway"]
        async with wire_to(cluster) as wire, plain(gateway) as http:
            assert await wire.control("world_size") == (await http.get("/get_world_size")).json() == {"world_size": 1}
            ids = [await wire.submit(SHORT | {"structured_outputs": {"regex": f"{n}[a-z]{{4}}"}}) for n in range(8)]
            assert [(await wire.answer(id)).text()[:-4] for id in ids] == list("01234567")
            workers = (await wire.control("status"))["workers"]
    assert Counter(worker["stage"] for worker in workers) == dict.fromkeys(stages, 2)


def test_up_starts_one_engine_for_each_rank():
    plan = _processes(start_up(Settings(data_parallel_size=3)), gateway=False)
    assert [changes["data_parallel_rank"] for stage, changes in plan if stage == "decode"] == [0, 1, 2]


async def test_a_stage_that_fronts_ranks_2_and_3_of_4_reports_4(broker_url, tiny_model):
    with deployment(broker_url, tiny_model, data_parallel_size=4) as cluster:
        cluster.start("admission", engine_start_index=2, engine_count=2)
        async with wire_to(cluster) as wire:
            assert await wire.control("world_size") == {"world_size": 4}
            (worker,) = (await wire.control("status"))["workers"]
    assert (worker["engine_start_index"], worker["engine_count"]) == (2, 2)


@pytest.mark.parametrize("command", ["stage admission", "up", "init"])
def test_ranks_3_and_4_of_4_are_refused_with_no_connection_made(tiny_model, command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ["--model", tiny_model, "--nats-url", f"nats://127.0.0.1:{listener.getsockname()[1]}"]
        flags += ["--data-parallel-size", "4", "--engine-start-index", "3", "--engine-count", "2"]
        headrace = [sys.executable, "-P", "-m", "headrace"]
        done = subprocess.run([*headrace, *command.split(), *flags], capture_output=True, text=True)
        assert select.select([listener], [], [], 0)[0] == []
    assert done.returncode == 2
    assert "ranks 3 to 4" in done.stderr


async def test_only_init_changes_the_record(broker_url, tiny_model, tmp_path):
    other = str(build_checkpoint(tmp_path, added_tokens=["<new>"]).folder)
    with deployment(broker_url, tiny_model, served_model_name="first") as cluster:
        old = cluster.start("admission", prepare=check_the_record_often)
        for change, said in [
            ({"served_model_name": "second"}, "--model is second here but first in"),
            ({"model": other}, r"the tokenizer is \w+ here but \w+ in"),
            ({"data_parallel_size": 2}, "--data-parallel-size is 2 here but 1 in"),
        ]:
            with pytest.raises(SetupError, match=f"{said} .*`headrace init`"):
                await as_stage(join, cluster, **change)
        await as_stage(join, cluster)
        assert old.alive

        await as_stage(initialize, cluster, data_parallel_size=2)
        await as_stage(join, cluster, data_parallel_size=2)
        with pytest.raises(SetupError, match="--data-parallel-size is 1 here but 2 in"):
            await as_stage(join, cluster)
        assert old.wait() == 1


async def test_of_stages_that_disagree_and_start_together_one_is_recorded(broker_url, tiny_model):
    cluster, joined = deployment(broker_url, tiny_model), []

    async def try_joining(size):
        try:
            await as_stage(join, cluster, data_parallel_size=size)
            joined.append(size)
        except SetupError:
            pass

    async with anyio.create_task_group() as tasks:
        for size in range(1, 5):
            tasks.start_soon(try_joining, size)
    assert len(joined) == 1


async def test_replicas_are_set_by_the_first_stage_and_changed_by_init(tiny_model, tmp_path, caplog):
    with broker_cluster(tmp_path) as nodes:
        cluster = deployment(",".join(node.url for node in nodes), tiny_model)
        async with wire_to(cluster) as wire:

            async def replicas():
                names = [f"{cluster.prefix}_{kind}".upper() for kind in KINDS]
                return {(await wire.client.jetstream().stream_info(name)).config.num_replicas for name in names}

            await as_stage(join, cluster, replicas=1)
            await as_stage(join, cluster, replicas=3)
            assert await replicas() == {1}
            assert "--replicas stays at the broker's 1; `headrace init` changes it" in caplog.text
            await as_stage(initialize, cluster, replicas=3)
            assert await replicas() == {3}


async def test_a_stage_is_healthy_only_while_it_can_serve(tiny_model, tmp_path):
    port = any_port()

    async def becomes(status, path=b"/health"):
        async def probe():
            try:
                async with await anyio.connect_tcp("127.0.0.1", port) as stream:
                    await stream.send(b"GET %s HTTP/1.0\r\n\r\n" % path)
                    return (await stream.receive()).split()[1] == status
            except OSError:
                return False

        return await eventually(probe, f"the status {status}")

    with Broker(tmp_path) as broker, Cluster(broker.url, tiny_model) as cluster:
        decode = cluster.launch("decode", load_model=model_held_back(tmp_path / "go"), metrics_port=port)
        assert await becomes(b"503")
        assert await becomes(b"200", b"/live")
        (tmp_path / "go").touch()
        decode.wait_ready()
        assert await becomes(b"200")
        broker.kill()
        assert await becomes(b"503")
        assert await becomes(b"200", b"/live")
        broker.start()
        assert await becomes(b"200")
