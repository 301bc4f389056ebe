"""Two data ranks, each sharded over two CPU processes by gloo."""

from contextlib import closing

import psutil
import pytest

from headrace.parsers.output_format import OutputFormat
from headrace.schemas.job import Job, Sampling
from headrace.stages.decode.engine import Engine
from headrace.stages.decode.model import ModelOptions, load_model
from support.broker import wait_until
from support.cluster import Cluster
from support.scripted import drain
from support.tiny import build_checkpoint
from support.wire import wire_to

PROMPTS = [[5], list(range(10, 50)), [7, 8, 7, 8, 7]]
SAMPLING = {"max_tokens": 24, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """With biases on the projections that are cut both ways."""
    return build_checkpoint(tmp_path_factory.mktemp("model"), dtype="float32", attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def cluster(broker_url, checkpoint):
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2, "device": "cpu", "kv_cache_size": "4MiB"}
    with Cluster(broker_url, checkpoint.folder, keep_logs=True, **sizes) as cluster:
        cluster.ranks = [cluster.launch("decode", data_parallel_rank=rank) for rank in (0, 1)]
        cluster.start_all("admission", "detokenize")
        for rank in cluster.ranks:
            rank.wait_ready()
        yield cluster


@pytest.fixture(scope="module")
def one_ranks_tokens(checkpoint):
    model = load_model(checkpoint, ModelOptions(device="cpu", max_model_len=128, threads=1))
    with closing(Engine(model, OutputFormat(checkpoint.vocabulary, None, None), None)) as engine:
        for number, prompt in enumerate(PROMPTS):
            engine.add(str(number), Job(prompt=tuple(prompt), sampling=Sampling(**SAMPLING)))
        outcomes = drain(engine)
    return [outcomes[str(number)].tokens for number in range(len(PROMPTS))]


async def tokens_of(wire, id):
    assert (await wire.answer(id)).ending["finish_reason"] == "length"
    return [token for record in await wire.stored("tokens", id) for token in record.get("ids", ())]


@pytest.mark.parametrize("rank", [0, 1])
async def test_two_cpu_ranks_over_gloo_give_one_ranks_tokens(cluster, one_ranks_tokens, rank):
    async with wire_to(cluster) as wire:
        ids = [await wire.submit(SAMPLING | {"prompt": prompt, "data_parallel_rank": rank}) for prompt in PROMPTS]
        assert [await tokens_of(wire, id) for id in ids] == one_ranks_tokens


async def test_two_data_ranks_of_two_report_a_world_size_of_4_or_2_without_data_parallelism(cluster):
    async with wire_to(cluster) as wire:
        assert await wire.control("world_size") == {"world_size": 4}
        assert await wire.control("world_size", {"include_dp": False}) == {"world_size": 2}


def test_a_leader_and_its_follower_end_together(cluster):
    (first,), (second,) = (psutil.Process(rank.pid).children() for rank in cluster.ranks)
    first.kill()
    assert cluster.ranks[0].wait() == 1
    psutil.Process(cluster.ranks[1].pid).kill()
    wait_until(lambda: has_ended(second), "the follower's end")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
