"""Each C kernel against torch, for every instruction set that this CPU can run."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.stages.decode.batch import Row
from headrace.stages.decode.model.attention import AttentionLayer
from headrace.stages.decode.model.cpu.bindings import FORMATS, declare
from headrace.stages.decode.model.cpu.build import (
    INSTRUCTION_FLAGS,
    KernelsUnavailableError,
    instruction_flags,
    load_library,
)
from headrace.stages.decode.model.cpu.cache import KernelCache
from headrace.stages.decode.model.cpu.host import Arena
from headrace.stages.decode.model.cpu.linear import PackedLinear
from headrace.stages.decode.model.packing import pack
from headrace.stages.decode.model.plain_cache import PlainCache

PAGES = 64
LAYERS = {
    "grouped": AttentionLayer(9, 3, 64, 64, 0.125),
    "ungrouped": AttentionLayer(2, 2, 16, 16, 0.25),
    "one-kv-head": AttentionLayer(7, 1, 80, 80, 0.1),
    "sharp": AttentionLayer(2, 1, 32, 32, 8.0),
    "short-window": AttentionLayer(4, 2, 32, 32, 0.2, window=5),
    "long-window": AttentionLayer(4, 2, 128, 128, 0.1, window=100),
    "soft-cap": AttentionLayer(4, 2, 32, 32, 0.5, soft_cap=3.0),
    "sinks": AttentionLayer(4, 2, 32, 32, 0.2, window=64, sinks=torch.tensor([-3.0, 0.0, 2.0, 90.0])),
}


@pytest.fixture(scope="module", params=["native", "AVX2"])
def kernels(request):
    if request.param == "AVX2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is either this CPU's native set or beyond it")
    try:
        flags = INSTRUCTION_FLAGS.get(request.param) or instruction_flags()
    except KernelsUnavailableError as reason:
        pytest.skip(str(reason))
    library = declare(load_library(flags))
    library.set_threads(3)
    return library


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (64, 48), (100, 3001)])
def test_a_product_equals_torch_and_is_the_same_in_any_batch(kernels, dtype, outputs, inputs):
    weight, bias, batch = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(131, inputs)
    linear = PackedLinear(kernels, weight, bias, Arena())
    whole = linear(batch)
    torch.testing.assert_close(whole.double(), batch.double() @ weight.double().T + bias, atol=1e-3, rtol=1e-5)
    for rows in range(27):
        assert torch.equal(linear(batch[5 : 5 + rows]), whole[5 : 5 + rows])


def test_chosen_columns_equal_the_full_product_to_the_bit(kernels):
    linear = PackedLinear(kernels, torch.randn(1001, 32).bfloat16(), torch.randn(1001), Arena())
    batch, wanted = torch.randn(3, 32), torch.tensor([1000, 0, 31, 32, 500, 0])
    assert torch.equal(linear.columns(batch, wanted), linear(batch)[:, wanted])
    for outside in (-1, 1001):
        with pytest.raises(IndexError):
            linear.columns(batch, torch.tensor([outside]))


def test_callers_on_several_threads_share_the_pool(kernels):
    linear, batch = PackedLinear(kernels, torch.randn(256, 64), None, Arena()), torch.randn(30, 64)
    expected = linear(batch)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: torch.equal(linear(batch), expected), range(600)))


def attend(cache, layer, rows, fill=torch.randn):
    count = sum(len(row.tokens) for row in rows)
    torch.manual_seed(count)
    states = [fill(count, heads, layer.key_size) for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    return cache.begin(pack(rows, PAGES))(0, *states)


@pytest.mark.parametrize("name", LAYERS)
def test_attention_equals_torch_over_a_shared_prefix_and_stale_pages(kernels, name):
    layer, rng = LAYERS[name], random.Random(name)
    fast, plain = KernelCache(kernels, [layer], PAGES), PlainCache([layer], PAGES, torch.device("cpu"), torch.float32)
    for cache in (fast, plain):
        leftovers = [Row([0] * 16, 0, [page], 0) for page in range(PAGES)]
        attend(cache, layer, leftovers, lambda *shape: torch.full(shape, torch.nan))
    free = iter(rng.sample(range(PAGES), PAGES))
    prefix = list(itertools.islice(free, 9))
    shared_pages = [9, 9, 4, 0]
    tables = [prefix[:count] + list(itertools.islice(free, 10)) for count in shared_pages]
    lengths = [16 * count for count in shared_pages]
    rows = [Row([0] * 144, 0, prefix, 0)]
    for _ in range(4):
        for index, table in enumerate(tables):
            rows.append(Row([0] * rng.choice([1, 1, 2, 15, 16, 33]), lengths[index], table, 0))
            lengths[index] += len(rows[-1].tokens)
        torch.testing.assert_close(attend(fast, layer, rows), attend(plain, layer, rows), atol=1e-4, rtol=1e-4)
        rows = []
