"""Whole models in the fast arithmetic: GGUF files, `--quantization`, and the cache of packed weights."""

import logging
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.block_modules import BlockLinear
from headrace.stages.decode.model.cpu import weight_cache
from headrace.stages.decode.model.cpu.fused.step import FusedStep
from headrace.stages.decode.model.cpu.matrix import PackedMatrix
from headrace.stages.decode.model.cpu.recipes import format_for
from headrace.stages.decode.model.dequantize import dequantize
from headrace.stages.decode.model.formats import Format
from support.gguf_files import build_gguf, rebuilt_model
from support.kernels import QUANTIZED, expanded, random_blocks
from support.logits import random_tokens, reference, run_in_chunks
from support.tiny import build_checkpoint

OPTIONS = ModelOptions(device="cpu", max_model_len=256, threads=1)
INT4 = replace(OPTIONS, quantization="int4")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.04}
KERNEL_TYPES = [each.name for each in Format if each not in (Format.FP4, Format.FP8)]  # Those are no types of GGUF.
TOKENS = random_tokens(random.Random(0), 70)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def cached_files(tmp_path, monkeypatch):
    """Gives the test a weight cache of its own, and lists the files in it."""
    monkeypatch.setattr("headrace.stages.decode.model.cpu.packer.cache_folder", lambda: tmp_path / "cache")
    return lambda: list((tmp_path / "cache").glob("weights/*.v*"))


def logits_of(model, tokens=TOKENS):
    return model.logits(model.forward([Row(tokens, 0, range(16), len(tokens))]))


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_same_in_any_batch(checkpoint, options):
    rng = random.Random(2)
    sequences = [random_tokens(rng, count) for count in (3, 70, 200)]
    model = load_model(checkpoint, options)
    assert isinstance(model.step, FusedStep)
    alone = [logits_of(model, tokens) for tokens in sequences]
    together = run_in_chunks(load_model(checkpoint, replace(options, threads=3)), sequences, rng)
    assert all(map(torch.equal, together, alone))


@pytest.mark.parametrize("kind", KERNEL_TYPES)
def test_a_file_stays_in_its_format_and_gives_the_logits_of_its_weights(wide, tmp_path, kind):
    checkpoint = build_gguf(wide, tmp_path / "model.gguf", kind)
    expected = rebuilt_model(checkpoint)(torch.tensor([TOKENS])).logits[0]
    assert error_of(logits_of(load_model(checkpoint, replace(OPTIONS, compute_dtype="float32"))), expected) < 1e-4
    fast = load_model(checkpoint, OPTIONS)
    assert fast.head.packed.format.name == kind
    assert error_of(logits_of(fast), expected) < 0.1


@pytest.mark.parametrize("kind", [*KERNEL_TYPES, "mixed"])
def test_a_files_logits_are_the_same_to_the_bit_in_any_batch_on_any_threads(wide, tmp_path, kind):
    kinds = iter(KERNEL_TYPES * 2)
    types = (lambda name: next(kinds)) if kind == "mixed" else kind
    assert_same_in_any_batch(build_gguf(wide, tmp_path / "model.gguf", types), OPTIONS)


@pytest.mark.parametrize(
    ("family", "config", "quantization"),
    [
        ("smollm3", {"no_rope_layers": [0, 1], "tie_word_embeddings": True}, "int4"),
        ("granite", {"logits_scaling": 8.0, "residual_multiplier": 0.22, "embedding_multiplier": 12.0}, "int8"),
        ("gemma", {"head_dim": 32}, None),
        ("gemma2", {}, "int8"),
        ("gemma3_text", {}, "int4"),
    ],
)
def test_each_family_is_fused_and_the_same_in_any_batch(tmp_path, family, config, quantization):
    checkpoint = build_checkpoint(tmp_path, family, **WIDE | config)
    assert_same_in_any_batch(checkpoint, replace(OPTIONS, quantization=quantization))


@pytest.mark.parametrize("kind", ["Q4_1", "Q3_K", "IQ4_XS"])
def test_a_type_without_a_kernel_is_served_and_its_cost_logged(wide, tmp_path, caplog, kind):
    checkpoint = build_gguf(wide, tmp_path / "model.gguf", kind)
    found = logits_of(load_model(checkpoint, OPTIONS))
    assert error_of(found, rebuilt_model(checkpoint)(torch.tensor([TOKENS])).logits[0]) < 0.15
    assert f"{kind} has no kernel, so its 16 tensors are held as Q8_0" in caplog.text


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_without_the_kernels_a_file_stays_packed_unless_a_type_is_named(wide, tmp_path, caplog, dtype):
    checkpoint = build_gguf(wide, tmp_path / "model.gguf", "Q8_0")
    model = load_model(checkpoint, replace(OPTIONS, kernels=False, dtype=dtype))
    assert error_of(logits_of(model), rebuilt_model(checkpoint)(torch.tensor([TOKENS])).logits[0]) < 0.01
    assert isinstance(model.head, BlockLinear) == (dtype == "auto") != ("quantized weights become" in caplog.text)


@pytest.mark.parametrize("format", QUANTIZED, ids=lambda each: each.name)
def test_torch_expands_blocks_as_another_reader_does(format):
    blocks = random_blocks(np.random.default_rng(0), format, 5, 512, [0.5, -0.75, 0, 2**-8])
    assert np.array_equal(dequantize(torch.from_numpy(blocks), format), expanded(blocks, format))


def test_more_bits_come_closer_to_the_checkpoint(wide):
    expected = reference(wide)(TOKENS)
    stored, int8, int4 = (
        error_of(logits_of(load_model(wide, replace(OPTIONS, quantization=each))), expected)
        for each in (None, "int8", "int4")
    )
    assert stored < int8 < int4
    assert (stored < 0.01, int8 < 0.04, int4 < 0.3) == (True, True, True)


def test_a_16_bit_gguf_file_is_quantized_as_its_checkpoint_is(wide, tmp_path):
    from_file = load_model(build_gguf(wide, tmp_path / "model.gguf", "BF16"), INT4)
    assert torch.equal(logits_of(from_file), logits_of(load_model(wide, INT4)))


@pytest.mark.parametrize(
    ("name", "inputs", "format"),
    [
        ("model.layers.5.mlp.up_proj", 2048, Format.Q4_K),
        ("model.layers.0.mlp.down_proj", 2048, Format.Q6_K),
        ("model.layers.5.mlp.down_proj", 2048, Format.Q4_K),
        ("model.layers.5.mlp.up_proj", 576, Format.Q5_0),
        ("model.layers.0.self_attn.v_proj", 576, Format.Q8_0),
        ("model.layers.5.mlp.up_proj", 88, None),
        ("model.layers.5.mlp.gate", 2048, None),
    ],
)
def test_int4_chooses_by_a_matrixs_place_and_width(name, inputs, format):
    assert format_for("int4", name, inputs, layer_count=36, is_head=False) is format


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int2"}, "--quantization must be"),
        ({"compute_dtype": "int8"}, "--compute-dtype must be"),
        ({"quantization": "int8", "kernels": False}, "--quantization needs the CPU kernels"),
    ],
)
def test_a_wrong_option_is_named(wide, options, message):
    with pytest.raises(SetupError, match=message):
        load_model(wide, replace(OPTIONS, **options))


def test_a_quantized_file_is_not_quantized_again(wide, tmp_path):
    with pytest.raises(SetupError, match="quantized already, as Q4_K"):
        load_model(build_gguf(wide, tmp_path / "model.gguf", "Q4_K"), INT4)


def changed_copy(checkpoint, folder, factor):
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True)
    weights = load_file(file := folder / "model.safetensors")
    changed = weights | {"lm_head.weight": weights["lm_head.weight"] * factor}
    file.unlink()
    save_file(changed, file)
    return Checkpoint.open(str(folder), weights=True)


def test_logits_that_are_not_numbers_are_blamed_on_the_weights(wide, tmp_path):
    with pytest.raises(SetupError, match="not numbers: its weights are damaged"):
        load_model(changed_copy(wide, tmp_path / "copy", torch.nan), ModelOptions(max_model_len=64, device="cpu"))


def test_weights_that_are_not_numbers_are_refused(wide, tmp_path, cached_files):
    with pytest.raises(SetupError, match=r"lm_head .* not all numbers"):
        load_model(changed_copy(wide, tmp_path / "model", torch.nan), INT4)
    assert not cached_files()


def test_a_second_start_maps_the_cache_and_packs_nothing(wide, cached_files, monkeypatch):
    expected = logits_of(load_model(wide, INT4))
    assert len(cached_files()) == 1
    monkeypatch.setattr(PackedMatrix, "_quantize", None)
    assert torch.equal(logits_of(load_model(wide, INT4)), expected)


@pytest.mark.parametrize("damage", [lambda data: data[:-9000], lambda data: bytes(64) + data[64:], lambda data: b""])
def test_a_damaged_cache_is_made_again(wide, cached_files, damage):
    expected = logits_of(load_model(wide, INT4))
    [file] = cached_files()
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(whole))
    assert torch.equal(logits_of(load_model(wide, INT4)), expected)
    assert file.read_bytes() == whole


def test_changed_weights_replace_their_cache_and_leave_a_running_model_whole(wide, tmp_path, cached_files):
    running = load_model(changed_copy(wide, tmp_path / "model", 1), INT4)
    before = logits_of(running)
    after = logits_of(load_model(changed_copy(wide, tmp_path / "model", 2), INT4))
    assert error_of(after, 2 * before) < 0.05
    assert len(cached_files()) == 1
    assert torch.equal(logits_of(running), before)


def test_the_cache_of_a_deleted_model_goes_when_another_is_made(wide, tmp_path, cached_files):
    load_model(wide, INT4)
    [kept] = cached_files()
    load_model(changed_copy(wide, tmp_path / "model", 1), INT4)
    [orphan] = set(cached_files()) - {kept}
    shutil.rmtree(tmp_path / "model")
    load_model(wide, replace(OPTIONS, quantization="int8"))
    assert (kept.exists(), orphan.exists(), len(cached_files())) == (True, False, 2)


def test_without_room_for_a_cache_the_model_is_the_same(wide, cached_files, monkeypatch, caplog):
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr(weight_cache, "_SPARE_DISK_BYTES", 2**60)
        found = logits_of(load_model(wide, INT4))
    assert "every start packs them again" in caplog.text
    assert not cached_files()
    assert torch.equal(found, logits_of(load_model(wide, INT4)))
