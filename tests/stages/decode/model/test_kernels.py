"""Each C kernel against a reference, for every instruction set: natively, or else through portable intrinsics."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

from headrace.stages.decode.batch import Row, SavedState, StateUse
from headrace.stages.decode.model.attention import AttentionLayer
from headrace.stages.decode.model.cpu.cache import KernelCache
from headrace.stages.decode.model.cpu.instructions import INSTRUCTION_SETS, usable_sets
from headrace.stages.decode.model.cpu.linear import PackedLinear
from headrace.stages.decode.model.cpu.matrix import QUANTIZER_FORMATS
from headrace.stages.decode.model.cpu.self_check import kernels_match_torch, random_recurrent_layer
from headrace.stages.decode.model.cpu.states import KernelStates
from headrace.stages.decode.model.formats import FLOAT_FORMATS, Format
from headrace.stages.decode.model.packing import pack
from headrace.stages.decode.model.plain_cache import PlainCache
from headrace.stages.decode.model.recurrent.layer import Rule
from headrace.stages.decode.model.recurrent.plain_states import PlainStates
from support.kernels import QUANTIZED, expanded, kernels_for, packed, random_blocks, rounded_to_8_bits, with_scales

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


@pytest.fixture(params=INSTRUCTION_SETS, ids=lambda each: each.name)
def kernels(request):
    found = kernels_for(request.param)
    found.fast = False
    return found


@pytest.fixture
def native():
    if not (usable := usable_sets(torch.cpu.get_capabilities())):
        pytest.skip("this CPU has neither AVX2 nor NEON")
    return kernels_for(usable[0])


def float_linear(kernels, weight, bias=None):
    return PackedLinear(packed(kernels, FLOAT_FORMATS[weight.dtype], weight), bias)


def block_linear(kernels, format, blocks, inputs):
    return PackedLinear(packed(kernels, format, torch.from_numpy(blocks), inputs))


def assert_same_in_any_batch(linear, batch):
    whole = linear(batch)
    for rows in (*range(15), 26):
        assert torch.equal(linear(batch[5 : 5 + rows]), whole[5 : 5 + rows])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("features", "names"),
    [
        ("avx2 fma3 f16c", ["AVX2"]),
        ("avx2 fma3 f16c avx_vnni", ["AVX-VNNI", "AVX2"]),
        ("avx2 fma3 f16c avx512_f", ["AVX2"]),
        ("avx2 fma3 f16c avx512_f avx512_bw", ["AVX-512", "AVX2"]),
        ("avx512_f avx512_bw avx512_vnni avx512_bf16", ["AVX-512 VNNI BF16", "AVX-512 VNNI", "AVX-512"]),
        ("neon dot", ["NEON dotprod", "NEON"]),
        ("sse2 avx", []),
    ],
)
def test_a_cpu_gets_the_sets_that_it_has_fastest_first(features, names):
    assert [each.name for each in usable_sets(dict.fromkeys(features.split(), True))] == names


def test_the_start_up_check_passes(kernels):
    assert kernels_match_torch(kernels)


@pytest.mark.parametrize("dtype", FLOAT_FORMATS, ids=str)
@pytest.mark.parametrize(("outputs", "inputs", "rows"), [(1, 1, 31), (33, 17, 300), (64, 48, 31), (35, 3001, 61)])
def test_a_product_equals_torch_and_is_the_same_in_any_batch(kernels, dtype, outputs, inputs, rows):
    weight, bias, batch = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs), torch.randn(rows, inputs)
    linear = float_linear(kernels, weight, bias)
    expected = batch.double() @ weight.double().T + bias
    torch.testing.assert_close(linear(batch).double(), expected, atol=1e-3, rtol=1e-5)
    assert_same_in_any_batch(linear, batch)
    assert torch.equal(linear.packed.rows(torch.arange(outputs)), weight.float())


def test_fast_bfloat16_products_round_the_inputs_only_where_the_cpu_multiplies_them(kernels):
    weight, batch = torch.randn(70, 203).bfloat16(), torch.randn(50, 203)
    linear, kernels.fast = float_linear(kernels, weight), True
    inputs = batch.bfloat16() if kernels.multiplies_bfloat16 else batch
    torch.testing.assert_close(linear(batch).double(), inputs.double() @ weight.double().T, atol=1e-4, rtol=1e-5)
    assert_same_in_any_batch(linear, batch)


@pytest.mark.parametrize("format", QUANTIZED, ids=lambda each: each.name)
class TestQuantizedWeights:
    @pytest.mark.parametrize("scales", [[0.5, -0.75, 0, 2**-8], [2**-20, 3 * 2**-24]], ids=["normal", "subnormal"])
    def test_rows_expand_as_the_gguf_package_expands_them(self, kernels, format, scales):
        blocks = random_blocks(np.random.default_rng(0), format, 37, 512, scales)
        rows = block_linear(kernels, format, blocks, 512).packed.rows(torch.arange(37))
        assert np.array_equal(rows, expanded(blocks, format))

    @pytest.mark.parametrize("rows", [*range(1, 8), 13, 150])
    def test_a_product_equals_the_integer_sums_exactly(self, kernels, format, rows):
        """With scales of 1, and inputs that are integers already, no float operation rounds."""
        rng, width = np.random.default_rng(rows), 768 + 32 * (format.block_weights == 32)
        blocks = random_blocks(rng, format, 37, width, [1, -1])
        if format is Format.FP8:  # Its whole numbers from 8 to 15, of either sign.
            blocks.reshape(-1, 36)[:, 4:] = blocks.reshape(-1, 36)[:, 4:] & 0x87 | 0x50
        inputs = rng.integers(-9, 10, (rows, width))
        inputs[:, 7::32] = rng.choice([127, -127], (rows, width // 32))
        linear, kernels.fast = block_linear(kernels, format, blocks, width), True
        expected = inputs @ expanded(blocks, format).astype(np.int64).T
        assert np.array_equal(linear(torch.from_numpy(inputs).float()), expected)

    @pytest.mark.parametrize("rows", [2, 16])
    def test_the_largest_weights_and_inputs_overflow_nothing(self, kernels, format, rows):
        fills = np.array([0x00, 0xFF, 0x80, 0x7F], np.uint8)[:, None].repeat(format.row_bytes(256), 1)
        if format is Format.Q6_K:
            fills[:, 192:208] = 1  # Its 8-bit scales.
        size = format.row_bytes(format.block_weights)
        blocks = with_scales(fills.reshape(-1, size), format, np.random.default_rng(0), [1]).reshape(4, -1)
        inputs = np.zeros((rows, 256), np.int64)
        inputs[::2, :32], inputs[1::2, -32:] = 127, -127
        linear, kernels.fast = block_linear(kernels, format, blocks, 256), True
        expected = inputs @ expanded(blocks, format).astype(np.int64).T
        assert np.array_equal(linear(torch.from_numpy(inputs).float()), expected)

    @pytest.mark.parametrize("fast", [True, False], ids=["int8", "float32"])
    def test_real_inputs_match_the_reference_and_are_the_same_in_any_batch(self, kernels, format, fast):
        rng = np.random.default_rng(1)
        blocks = random_blocks(rng, format, 33, 768, rng.normal(0, 0.01, 100))
        inputs = rng.standard_t(3, (31, 768)).astype(np.float32)
        inputs[6], inputs[7, :32], inputs[8] = 0, 0, inputs[8] * 1e20
        linear, kernels.fast = block_linear(kernels, format, blocks, 768), fast
        is_rounded = fast and format is not Format.FP8
        expected = (rounded_to_8_bits(inputs) if is_rounded else inputs) @ expanded(blocks, format).astype(np.float64).T
        errors = np.abs(linear(torch.from_numpy(inputs)).numpy() - expected)
        assert (errors <= 1e-5 * np.abs(expected).max(1, keepdims=True)).all()
        assert_same_in_any_batch(linear, torch.from_numpy(inputs))


def relative_error(found, weights):
    return float((torch.as_tensor(found) - weights).norm() / weights.norm())


@pytest.mark.parametrize("format", QUANTIZER_FORMATS, ids=lambda each: each.name)
class TestQuantizer:
    def test_it_loses_less_than_plain_rounding_to_as_many_bits(self, native, format):
        weights = torch.randn(50, 1024).bfloat16().float()
        found = relative_error(packed(native, format, weights).rows(torch.arange(50)), weights)
        if format is Format.Q6_K:
            steps = weights.view(-1, 16).abs().amax(1, keepdim=True) / 31
            plain = ((weights.view(-1, 16) / steps).round() * steps).view_as(weights)
        else:
            kind = gguf.GGMLQuantizationType.Q4_1 if format is Format.Q4_K else gguf.GGMLQuantizationType(format)
            plain = gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind)
        assert found < 0.97 * relative_error(plain, weights)

    @pytest.mark.parametrize("dtype", FLOAT_FORMATS, ids=str)
    def test_odd_rows_come_out_close(self, native, format, dtype):
        weights = torch.randn(7, 256)
        weights[0], weights[1], weights[2], weights[3] = 0, 0.5, -0.5, weights[3].abs()
        weights[4, 32:], weights[5, 3], weights[6] = 0, 300, weights[6] * 2e-3
        weights = weights.to(dtype)
        misses = (packed(native, format, weights).rows(torch.arange(7)) - weights).abs().amax(1)
        assert (misses <= 0.1 * weights.abs().amax(1)).all()

    def test_every_instruction_set_gives_the_same_weights(self, kernels, native, format):
        weights, rows = torch.randn(19, 256).bfloat16(), torch.arange(19)
        assert torch.equal(packed(kernels, format, weights).rows(rows), packed(native, format, weights).rows(rows))


def test_chosen_columns_equal_the_full_product_to_the_bit(kernels):
    linear = float_linear(kernels, torch.randn(1001, 32).bfloat16(), torch.randn(1001))
    batch, wanted = torch.randn(3, 32), torch.tensor([1000, 0, 31, 32, 500, 0])
    assert torch.equal(linear.columns(batch, wanted), linear(batch)[:, wanted])
    for outside in (-1, 1001):
        with pytest.raises(IndexError):
            linear.columns(batch, torch.tensor([outside]))
        with pytest.raises(IndexError):
            linear.packed.rows(torch.tensor([outside]))


def test_callers_on_several_threads_share_the_pool(native):
    linear, batch = float_linear(native, torch.randn(256, 64)), torch.randn(30, 64)
    expected = linear(batch)
    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(lambda _: torch.equal(linear(batch), expected), range(600)))


def float16_noise(*shape):
    return torch.randn(shape).half().float()


def attend(cache, layer, rows, fill=float16_noise):
    count = sum(len(row.tokens) for row in rows)
    torch.manual_seed(count)
    states = [fill(count, heads, layer.key_size) for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    return cache.begin(pack(rows, PAGES))(0, *states)


def test_a_value_beyond_float16_is_stored_as_its_largest_number(kernels):
    layer = LAYERS["ungrouped"]
    cache = KernelCache(kernels, [layer], PAGES, torch.float16)
    found = attend(cache, layer, [Row([0], 0, [0], 0)], lambda *shape: torch.full(shape, -1e6))
    assert torch.equal(found, torch.full_like(found, -65504))


@pytest.mark.parametrize("rule", Rule, ids=lambda each: each.name)
def test_recurrent_layers_equal_torch_through_replays_and_snapshots(kernels, rule):
    layer, rng = random_recurrent_layer(rule, torch.Generator().manual_seed(1)), random.Random(0)
    fast, plain = KernelStates(kernels, [layer], 8), PlainStates([layer], 8, torch.device("cpu"))
    sources, lengths = [None] * 3, [0] * 3
    for _ in range(6):
        rows = []
        for index, start in enumerate(lengths):
            count = rng.choice([1, 1, 5, 13, 40])
            pending = rng.randint(0, min(count, 13))
            kept = SavedState(index, start + count - pending)
            snapshot = SavedState(index + 4, rng.randint(start, kept.position))
            rows.append(Row([0] * count, start, range(16), 0, state=StateUse(sources[index], [snapshot, kept])))
            # The next row goes on after some of the pending tokens, or from the snapshot.
            after = (kept, kept.position + rng.randint(0, pending)), (snapshot, snapshot.position)
            sources[index], lengths[index] = rng.choice(after)
        batch = pack(rows, PAGES)
        inputs = torch.randn(len(batch.tokens), layer.channels)
        torch.testing.assert_close(fast.begin(batch)(0, inputs), plain.begin(batch)(0, inputs), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_attention_equals_torch_over_a_shared_prefix_and_stale_pages(kernels, name, dtype):
    layer, rng = LAYERS[name], random.Random(name)
    fast = KernelCache(kernels, [layer], PAGES, dtype)
    plain = PlainCache([layer], PAGES, torch.device("cpu"), torch.float32)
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
