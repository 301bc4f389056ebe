"""Each Triton kernel against torch, and compiled for real GPUs without one."""

import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import rms_norm, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import ModelOptions
from headrace.stages.decode.model.attention import AttentionLayer
from headrace.stages.decode.model.cuda.tiling import Processors
from headrace.stages.decode.model.packing import pack
from headrace.stages.decode.model.plain_cache import PlainCache
from support.gpu import DEVICE, HAS_GPU, SMALL_GPU, cuda_backend, runs_kernels, with_triton

triton = pytest.importorskip("triton", reason="Triton is not installed on this platform")

from headrace.stages.decode.model.cuda import attention_kernels, dense, layer_kernels  # noqa: E402
from headrace.stages.decode.model.cuda.cache import TritonCache  # noqa: E402

PAGES = 48
CPU = torch.device("cpu")
# The interpreter has no bfloat16 arithmetic.
HALF = torch.bfloat16 if HAS_GPU else torch.float16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
LAYERS = {
    "grouped": {},
    "ungrouped": {"heads": 1, "kv_heads": 1},
    "odd-sizes": {"heads": 3, "kv_heads": 1, "key_size": 24, "value_size": 20},
    "one-large-group": {"heads": 20, "kv_heads": 1},
    "window": {"window": 20, "kv_heads": 1},
    "soft-cap": {"soft_cap": 1.5, "kv_heads": 1},
    "sinks-and-window": {"sinks": [-1.0, 0.0, 2.0, 5.0], "window": 70},
}


def layer_of(sinks=None, device=DEVICE, **fields):
    sizes = {"heads": 4, "kv_heads": 2, "key_size": 16, "value_size": 16, "scale": 0.4}
    return AttentionLayer(**sizes | fields, sinks=sinks and torch.tensor(sinks, device=device))


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected, atol=TOLERANCE[found.dtype], rtol=TOLERANCE[found.dtype])


class Pair:
    """The same steps through the kernels and through float32 torch."""

    def __init__(self, layer, dtype=torch.float32, processors=SMALL_GPU):
        torch.manual_seed(0)
        self.layer, self.dtype = layer, dtype
        self.fast = TritonCache([layer], PAGES, DEVICE, dtype, most_rows=4, length=400, processors=processors)
        self.plain = PlainCache([layer], PAGES, DEVICE, torch.float32)
        self.pools = [*self.fast._keys, *self.fast._values]
        for pool in self.pools:
            pool.fill_(torch.nan)

    def step(self, *rows, padded_to=None):
        """Each row is (start, count, pages)."""
        batch, layer = pack([Row([0] * count, start, pages, 0) for start, count, pages in rows], PAGES), self.layer
        count = len(batch.tokens)
        shapes = (layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size)
        # Heads outermost, as transformers passes them.
        states = [randn(heads, padded_to or count, size, dtype=self.dtype).transpose(0, 1) for heads, size in shapes]
        found = self.fast.attend(self.fast.place(batch, padded_to and self.fast.padding(padded_to)), 0, *states)
        assert_close(found[:count], self.plain.begin(batch)(0, *(each[:count].float() for each in states)))
        assert not found[count:].any()


@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float32) for kind in LAYERS), ("sinks-and-window", HALF)], ids=str
)
@runs_kernels
def test_triton_attention_equals_torch_on_ragged_batches_and_page_edges(kind, dtype):
    pair, pages = Pair(layer_of(**LAYERS[kind]), dtype), random.Random(0).sample(range(PAGES), 24)
    first, second, third = pages[:12], pages[12:18], pages[18:]
    pair.step((0, 1, second), (0, 79, first), (0, 15, third))
    pair.step((15, 1, third), (79, 1, first), (1, 17, second))
    pair.step((80, 1, first), (16, 1, third))
    pair.step((78, 5, first))  # Over drafts that were rejected.


@pytest.mark.parametrize("kind", ["grouped", "window", "sinks-and-window"])
@runs_kernels
def test_triton_attention_splits_a_long_context_when_the_batch_is_small(kind):
    pair, pages = Pair(layer_of(**LAYERS[kind]), processors=SMALL_GPU._replace(number=2)), list(range(PAGES))[::-1]
    for pool, reference in zip(pair.pools, pair.plain._pools[0], strict=True):
        pool.copy_(reference.normal_())
    merge = attention_kernels.merge
    with mock.patch.object(merge, "run", wraps=merge.run) as merged:
        pair.step((383, 2, pages))
    assert merged.call_args.args[-1] >= 8


@runs_kernels
def test_triton_attention_reads_a_prefix_that_a_later_row_writes_in_the_same_step():
    Pair(layer_of()).step((32, 3, [4, 2, 7]), (0, 32, [4, 2]))


@pytest.mark.parametrize("bucket", [4, 8])
@runs_kernels
def test_triton_kernels_store_nothing_for_graph_padding(bucket):
    pair = Pair(layer_of())
    pair.step((0, 2, [3]), (0, 1, [5]), padded_to=bucket)
    for pool in pair.pools:
        assert (~pool.isnan()).any(2).any(1).nonzero()[:, 0].tolist() == [48, 49, 80]


@runs_kernels
def test_triton_page_tables_survive_more_sequences_than_tables():
    pair, kept = Pair(layer_of(**LAYERS["ungrouped"])), [0]
    pair.step((0, 3, kept))
    for page in range(1, 13, 4):
        pair.step(*((0, 1, [page + each]) for each in range(4)))
    pair.step((3, 1, kept))
    with pytest.raises(ValueError, match="a longer one"):
        pair.step((400, 1, list(range(26))))


def norm_of(width, dtype):
    return SimpleNamespace(weight=randn(width, dtype=dtype), variance_epsilon=0.01)


def normalized(states, norm):
    return rms_norm(states.float(), states.shape[-1:], norm.weight.float(), norm.variance_epsilon)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@runs_kernels
def test_triton_norm_and_gate_equal_torch(dtype):
    torch.manual_seed(0)
    hidden, update, norm = randn(3, 72, dtype=dtype), randn(3, 72, dtype=dtype), norm_of(72, dtype)
    summed, found = dense.add_and_normalize(hidden, update, norm)
    assert torch.equal(summed, hidden + update)
    assert_close(found, normalized(hidden + update, norm))
    both = randn(3, 2 * 1100, dtype=dtype)
    assert_close(dense.gate(both), silu(both[:, :1100].float()) * both[:, 1100:].float())


@pytest.mark.parametrize(("dtype", "has_norms"), [(torch.float32, False), (torch.float32, True), (HALF, True)], ids=str)
@runs_kernels
def test_triton_rotation_equals_transformers(dtype, has_norms):
    torch.manual_seed(0)
    projected, angles = randn(3, 15 * 24, dtype=dtype), randn(3, 12).repeat(1, 2)
    cosines, sines = angles.cos().to(dtype), angles.sin().to(dtype)
    query, key, value = projected.float().view(3, 15, 24).split([9, 3, 3], 1)
    attention = SimpleNamespace()
    if has_norms:
        attention.q_norm, attention.k_norm = norm_of(24, dtype), norm_of(24, dtype)
        query, key = normalized(query, attention.q_norm), normalized(key, attention.k_norm)
    found = dense.rotate(projected, cosines, sines, attention, layer_of(heads=9, kv_heads=3, key_size=24))
    for one, other in zip(
        found, (*apply_rotary_pos_emb(query, key, cosines.float(), sines.float()), value), strict=True
    ):
        assert_close(one, other)


@contextmanager
def compiling_for(capability, folder):
    """Gives what the product's own launches compile, with a driver that names the target and starts nothing."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"absent sm_{capability}",
        get_current_stream=lambda _: 0,
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, **options):
        assert "enable_fp_fusion" in options, "Triton's default depends on its version"
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.dict("os.environ", TRITON_CACHE_DIR=str(folder)),
    ):
        yield compiled


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, dtype=dtype)


def launch_attention(layer, lengths, shared_bytes, dtype=torch.bfloat16):
    cache = TritonCache([layer], PAGES, CPU, dtype, most_rows=2, length=400, processors=Processors(132, shared_bytes))
    attend = cache.begin(pack([Row([0] * count, 0, range(8), 0) for count in lengths], PAGES))
    heads = layer.heads, layer.kv_heads, layer.kv_heads
    attend(0, *(empty(sum(lengths), each, layer.key_size, dtype=dtype) for each in heads))


@with_triton(interpreted=False)
def test_every_triton_kernel_compiles_ahead_of_time_for_sm_90(tmp_path):
    qwen3 = layer_of(heads=32, kv_heads=8, key_size=128, value_size=128)
    unusual = layer_of([0.0] * 8, CPU, heads=8, kv_heads=4, key_size=256, value_size=256, window=128, soft_cap=50.0)
    with compiling_for(90, tmp_path) as compiled:
        launch_attention(qwen3, [1, 100], SMALL_GPU.shared_bytes)
        launch_attention(unusual, [1], SMALL_GPU.shared_bytes)
        norm = SimpleNamespace(weight=empty(4096), variance_epsilon=1e-6)
        dense.add_and_normalize(empty(1, 4096), empty(1, 4096), norm)
        for attention in (SimpleNamespace(), SimpleNamespace(q_norm=norm, k_norm=norm)):
            dense.rotate(empty(1, 48 * 128), empty(1, 128), empty(1, 128), attention, qwen3)
        dense.gate(empty(1, 2 * 12288))
    written = vars(attention_kernels) | vars(layer_kernels)
    kernels = {name for name, each in written.items() if isinstance(each, triton.JITFunction) and name[0] != "_"}
    assert {binary.name for binary in compiled} == kernels
    for binary in compiled:
        assert ".target sm_90" in binary.asm["ptx"]
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= 99 * 2**10, "too much shared memory for the smallest GPUs since Ampere"


@pytest.mark.parametrize(
    ("capability", "shared_kib", "size", "dtype"),
    [
        (86, 99, 128, torch.bfloat16),
        (86, 99, 512, torch.bfloat16),
        (86, 99, 256, torch.float32),
        (90, 227, 256, torch.bfloat16),
    ],
    ids=str,
)
@with_triton(interpreted=False)
def test_triton_attention_fits_in_the_shared_memory_of_the_gpu(tmp_path, capability, shared_kib, size, dtype):
    with compiling_for(capability, tmp_path) as compiled:
        launch_attention(layer_of(heads=8, key_size=size, value_size=size), [1, 100], shared_kib * 2**10, dtype)
    assert max(binary.metadata.shared for binary in compiled) <= shared_kib * 2**10


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [64, 96, 128, 256, 512])
@runs_kernels
def test_triton_attention_equals_torch_at_real_head_sizes_in_the_gpus_own_tiling(size, dtype):
    layer, pages = layer_of(heads=14, key_size=size, value_size=size, scale=size**-0.5), list(range(PAGES))
    pair = Pair(layer, dtype, cuda_backend(dtype, ModelOptions(max_model_len=400))._processors)
    pair.step((0, 301, pages[:25]), (0, 30, pages[25:]))
    pair.step((301, 1, pages[:25]), (30, 200, pages[25:]))
