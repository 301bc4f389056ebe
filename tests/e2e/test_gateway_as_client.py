"""The gateway runs without the model's packages or files, and learns the model from the broker."""

import json
import subprocess
import sys
from contextlib import contextmanager

import anyio
import pytest

from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.config.deployment import initialize
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from support import faults
from support.cluster import Cluster
from support.http import CHAT, asking, plain
from support.wire import eventually, wire_to

SERVER_ONLY = [
    *("torch", "transformers", "tokenizers", "numpy", "xgrammar", "llguidance", "huggingface_hub", "safetensors"),
    *("gguf", "jinja2", "jsonschema_rs", "regex", "psutil", "cachetools", "headrace.stages"),
]
SHORT = asking("Hi", max_tokens=2)


def command(cluster, *flags, absent=SERVER_ONLY):
    """`headrace stage gateway` where those packages cannot be imported, with timers that suit a test."""
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); from headrace.pipeline.cli import main; "
    if absent is SERVER_ONLY:
        program += "from headrace.pipeline.workers import runner; runner._RECORD_CHECK_INTERVAL_S = 0.1; "
        program += "from headrace.pipeline.gateway import completions; completions._MISSING_BEFORE_ACCEPTED_S = 600; "
    where = ["--nats-url", cluster.url, "--prefix", cluster.prefix, "--port", "0", "--storage-size", "256MiB"]
    return [sys.executable, "-P", "-c", program + "main()", "stage", "gateway", *where, *flags]


@contextmanager
def gateway(cluster, *flags):
    with subprocess.Popen(command(cluster, *flags), stdout=subprocess.PIPE, text=True) as process:
        try:
            process.ready_line = process.stdout.readline()
            assert process.ready_line.startswith("ready")
            yield process
        finally:
            process.kill()


@pytest.fixture
def cluster(broker_url, tiny_model):
    settings = {"served_model_name": "tiny", "max_model_len": 333, "data_parallel_size": 2}
    with Cluster(broker_url, tiny_model, load_model=faults.instant_model, **settings) as cluster:
        yield cluster


async def write_record(cluster, *, as_release_1=False, **changes):
    startup = start_up(Settings(**cluster.settings | changes))
    async with connect(startup.settings.auth, startup.settings.subjects, name="test") as connection:
        await initialize(streams := Streams(connection), startup)
        if as_release_1:
            subject = connection.subjects.of("deployment", "record")
            fields = json.loads((await streams.deployment.last(subject)).data)
            del fields["weights"], fields["max_model_len"]
            await streams.deployment.add(subject, json.dumps(fields).encode())


async def card(http):
    (model,) = (await http.get("/v1/models")).json()["data"]
    return model["id"], model["max_model_len"]


async def card_becomes(http, *expected):
    async def matches():
        return await card(http) == expected

    return await eventually(matches, f"the model card {expected}")


async def test_a_gateway_with_no_model_flags_starts_first_and_then_serves(cluster):
    with gateway(cluster) as process:
        async with plain(process) as http, wire_to(cluster) as wire:
            assert (await http.get("/health")).status_code == 503
            assert (await card(http))[1] is None
            assert [worker["stage"] for worker in (await wire.control("status"))["workers"]] == ["gateway"]

            cluster.start_all("admission", "decode", "detokenize")
            reply = (await http.post(CHAT, json=SHORT | {"model": "tiny"})).json()
            assert (reply["model"], reply["usage"]["completion_tokens"]) == ("tiny", 2)
            assert '"model":"tiny"' in (await http.post(CHAT, json=SHORT | {"stream": True})).text
            assert (await http.post(CHAT, json=SHORT | {"model": "other"})).status_code == 404
            assert await card(http) == ("tiny", 333)
            assert (await http.get("/get_world_size")).json() == {"world_size": 2}
            assert 'stage="decode"' in (await http.get("/metrics")).text


async def test_a_call_that_comes_before_the_record_is_answered_under_the_recorded_name(cluster):
    replies = []

    async def call():
        replies.append((await http.post(CHAT, json=SHORT | {"model": "tiny"})).json())

    async def is_stored():
        return (await wire.control("status"))["queues"]["admission"]

    with gateway(cluster) as process:
        async with plain(process) as http, wire_to(cluster) as wire, anyio.create_task_group() as tasks:
            tasks.start_soon(call)
            await eventually(is_stored, "the request to be stored")
            cluster.start_all("admission", "decode", "detokenize")
    assert replies[0]["model"] == "tiny"


async def test_its_flags_answer_until_there_is_a_record_and_must_then_match_it(cluster):
    with gateway(cluster, "--model", "no/such-model", "--max-model-len", "99", "--data-parallel-size", "3") as process:
        async with plain(process) as http:
            assert await card(http) == ("no/such-model", 99)
            assert (await http.get("/get_world_size")).json() == {"world_size": 3}
            assert (await http.post(CHAT, json=SHORT | {"model": "other"})).status_code == 404
        await write_record(cluster)
        assert process.wait(60) == 2

    refused = await anyio.run_process(command(cluster, "--model", "tiny", "--data-parallel-size", "3"), check=False)
    assert refused.returncode == 2
    assert b"--data-parallel-size is 3 here but 2 in the deployment's record" in refused.stderr


async def test_it_follows_a_record_that_init_replaces(cluster):
    await write_record(cluster)
    with gateway(cluster) as process:
        async with plain(process) as http, wire_to(cluster) as wire:
            assert await card(http) == ("tiny", 333)
            await write_record(cluster, served_model_name="next", max_model_len=44, data_parallel_size=5)
            assert await card_becomes(http, "next", 44)
            assert await wire.control("world_size") == (await http.get("/get_world_size")).json() == {"world_size": 5}


async def test_with_release_1s_record_the_context_length_comes_from_a_stage(cluster):
    await write_record(cluster, as_release_1=True)
    with gateway(cluster) as process:
        async with plain(process) as http:
            assert await card(http) == ("tiny", None)
            cluster.start_all("admission", "decode", "detokenize")
            assert await card_becomes(http, "tiny", 333)
            assert (await http.post(CHAT, json=SHORT)).json()["model"] == "tiny"


def test_without_the_http_packages_it_names_the_extra(cluster):
    refused = subprocess.run(command(cluster, absent=["starlette"]), capture_output=True, text=True)
    assert (refused.returncode, "[http] extra" in refused.stderr) == (2, True)
