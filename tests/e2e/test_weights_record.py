"""Decode workers with unlike weights cannot share a deployment, or resume each other's requests."""

import json
import shutil
from contextlib import asynccontextmanager

import anyio
import pytest

from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.config.deployment import hold_to_record, initialize, join, recorded_weights, with_weights
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.schemas.errors import SetupError
from headrace.schemas.status import Weights
from headrace.stages.checkpoint import Checkpoint
from support import faults
from support.cluster import Cluster
from support.gguf_files import write_gguf
from support.http import plain
from support.wire import wire_to

# As release 1 stored it for the tiny model.
RELEASE_1 = (
    b'{"v":1,"model":"tiny","tokenizer":"e6e2d92e54df2fa2","reasoning_parser":"none",'
    b'"tool_call_parser":"none","format":"0ede0275c5a11ebb","data_parallel_size":1,"tensor_parallel_size":1}'
)


@asynccontextmanager
async def streams_of(cluster):
    settings = Settings(**cluster.settings)
    async with connect(settings.auth, settings.subjects, name="test") as connection:
        yield Streams(connection)


def startup_of(cluster, **settings):
    return start_up(Settings(**cluster.settings | settings))


async def join_as_decode(streams, cluster, **settings):
    startup = startup_of(cluster, **settings)
    await join(streams, startup)
    await hold_to_record(streams, startup, startup.describe_weights())


async def test_release_1s_record_opens_and_gains_the_weights(broker_url, tiny_model, tmp_path):
    cluster = Cluster(broker_url, tiny_model, served_model_name="tiny")
    bare = shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    async with streams_of(cluster) as streams:
        await streams.create(startup_of(cluster).settings.storage, replace=False)
        subject = streams.connection.subjects.of("deployment", "record")
        await streams.deployment.add(subject, RELEASE_1)
        await join(streams, startup_of(cluster))
        assert (await streams.deployment.last(subject)).data == RELEASE_1

        await join_as_decode(streams, cluster, quantization="int8")
        weights = {"format": "safetensors F32", "quantization": "int8", "dtype": "auto", "compute_dtype": "auto"}
        weights["revision"] = startup_of(cluster).describe_weights().revision
        assert json.loads((await streams.deployment.last(subject)).data) == json.loads(RELEASE_1) | {"weights": weights}

        await join(streams, startup_of(cluster, model=str(bare)))
        file = write_gguf(Checkpoint.open(str(tiny_model)), tmp_path / "m.gguf")
        for settings, said in [
            ({}, "--quantization is none here but int8 in"),
            ({"quantization": "int8", "compute_dtype": "float32"}, "--compute-dtype is float32 here but auto in"),
            ({"quantization": "int8", "dtype": "float16"}, "--dtype is float16 here but auto in"),
            ({"quantization": "int8", "model": str(file)}, "format is GGUF F32 here but safetensors F32"),
        ]:
            with pytest.raises(SetupError, match=said):
                await join_as_decode(streams, cluster, **settings)

        await initialize(streams, startup_of(cluster, model=str(bare)))
        assert await recorded_weights(streams) == Weights(quantization="none", compute_dtype="auto")
        await join_as_decode(streams, cluster, dtype="float16")
        with pytest.raises(SetupError, match="the weights' format is GGUF F32 here but safetensors F32 in"):
            await join_as_decode(streams, cluster, dtype="float16", model=str(file))


def test_filling_in_keeps_what_a_newer_writer_added():
    record = b'{"v":1,"later":2,"weights":{"dtype":"auto","newer":3}}'
    assert with_weights(record, Weights(dtype="auto")) is None
    filled = json.loads(with_weights(record, Weights(revision="r")))
    assert filled == {"v": 1, "later": 2, "weights": {"dtype": "auto", "newer": 3, "revision": "r"}}


async def test_of_unlike_workers_that_start_together_one_is_recorded(broker_url, tiny_model):
    cluster, joined = Cluster(broker_url, tiny_model), []

    async def try_joining(revision):
        try:
            await hold_to_record(streams, startup, Weights(revision=revision))
            joined.append(revision)
        except SetupError:
            pass

    async with streams_of(cluster) as streams:
        await join(streams, startup := startup_of(cluster))
        async with anyio.create_task_group() as tasks:
            for revision in "abcd":
                tasks.start_soon(try_joining, revision)
        assert [(await recorded_weights(streams)).revision] == joined


async def test_a_request_is_not_resumed_on_other_weights(broker_url, tiny_model, tmp_path):
    old, new = (
        write_gguf(Checkpoint.open(str(tiny_model)), tmp_path / f"{kind}.gguf", kind) for kind in ("F16", "F32")
    )
    name = "maker/Tiny-GGUF:Q4_K_M"
    with Cluster(broker_url, old, served_model_name=name, load_model=faults.paced_model, lease="1s") as cluster:
        stages = cluster.start_all("admission", "decode", "detokenize", "gateway")
        async with wire_to(cluster) as wire, streams_of(cluster) as streams, plain(stages["gateway"]) as http:
            assert (await http.get(f"/v1/models/{name}")).json()["id"] == name
            assert (await wire.control("status"))["weights"]["format"] == "GGUF F16"
            id = await wire.submit({"model": name, "prompt": "a", "max_tokens": 2000, "ignore_eos": True})
            await wire.seen(id, "content")
            stages["decode"].kill()
            assert cluster.launch("decode", model=str(new)).wait() != 0

            await initialize(streams, startup_of(cluster, model=str(new)))
            cluster.start("decode", model=str(new))
            ending = (await wire.answer(id)).ending
            assert (ending["code"], ending["retryable"]) == ("internal", True)
            assert "weights changed" in ending["message"]
            assert (await wire.ask({"prompt": "a", "max_tokens": 2})).ending["finish_reason"] == "length"
