"""What start-up refuses, how it sizes the pool, and how it falls back."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.cpu import backend, build, plain
from headrace.stages.decode.model.cpu.fused import mixers
from headrace.stages.decode.model.cpu.fused.step import FusedStep
from headrace.stages.decode.model.cpu.instructions import usable_sets
from headrace.stages.decode.model.probe import paged_logits
from headrace.stages.decode.scheduling.windows import window_span
from support.architectures import build_architecture
from support.tiny import build_checkpoint

OPTIONS = ModelOptions(device="cpu", max_model_len=256, threads=1, compute_dtype="float32")
PAGE_BYTES = 2 * 2 * 2 * 16 * 4 * 16  # Layers, keys and values, kv heads, head size, float32, tokens.
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "original_max_position_embeddings": 128,
    "factor": 16.0,
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("llama"))


def edited(checkpoint, folder, **config):
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config | config))
    return Checkpoint.open(str(folder))


def some_logits(model):
    return model.logits(model.forward([Row([5, 6, 7], 0, [0], 3)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "--device must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"dtype": "int8"}, "--dtype must be"),
        ({"kv_cache_bytes": 15 * PAGE_BYTES}, "lower --max-model-len to 240"),
        ({"kv_cache_bytes": 2**60}, "do not fit in the memory"),
    ],
)
def test_a_wrong_option_is_named(llama, options, message):
    with pytest.raises(SetupError, match=message):
        load_model(llama, replace(OPTIONS, **options))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "is quantized with 'bitsandbytes'"),
        ({"model_type": "mine", "architectures": ["Mine"], "auto_map": {"AutoConfig": "a.B"}}, "Mine .* never run"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model .* not a decoder-only"),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM .* cannot be served"),
        ({"model_type": "jamba", "architectures": ["Jamba"]}, "Jamba .* recurrent layers of the kind JambaMambaMixer"),
        ({"rope_parameters": LONG_ROPE}, "--max-model-len 128"),
        ({"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ({"intermediate_size": 96}, "unlike its config.json"),
        ({"hidden_size": "wide"}, "rejects its config.json"),
        # Fields that this definition ignores, standing in for ones that a definition applies unknown to us.
        ({"logit_scale": 2.0}, "LlamaForCausalLM .* logits differ"),
        ({"sliding_window": 32}, "sliding window"),
    ],
)
def test_a_checkpoint_that_would_be_served_wrongly_is_refused(llama, tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        load_model(edited(llama, tmp_path, **config), OPTIONS)


def test_a_layer_for_multi_token_prediction_is_passed_over(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    checkpoint = build_checkpoint(tmp_path, "glm4_moe", head_dim=16, **experts)
    expected, weights = some_logits(load_model(checkpoint, OPTIONS)), load_file(file := checkpoint.weight_files[0])
    extra = {name.replace("layers.1.", "layers.46."): each.clone() for name, each in weights.items()}
    save_file(extra | weights, file)
    assert torch.equal(some_logits(load_model(checkpoint, OPTIONS)), expected)


def test_float32_tensors_are_kept_where_the_definition_has_another_prefix(tmp_path):
    checkpoint = build_architecture(tmp_path, "nemotron-h")
    weights = load_file(file := checkpoint.weight_files[0])
    assert any(name.startswith("backbone.") for name in weights)
    save_file(weights | {name: each.float() * 1.003 for name, each in weights.items() if each.ndim == 1}, file)
    found, exact = (load_model(checkpoint, replace(OPTIONS, dtype=dtype)) for dtype in ("auto", "float32"))
    assert torch.equal(paged_logits(found, [*range(8)]), paged_logits(exact, [*range(8)]))


@pytest.mark.parametrize(("name", "sequence_bytes"), [("qwen3.5", 2 * 2 * 32 * 4), ("gemma4", 2 * 2 * 32 * 4)])
def test_a_long_context_leaves_room_for_other_requests_states_and_windows(tmp_path, monkeypatch, name, sequence_bytes):
    """One sequence of the greatest length takes half of the free memory, which is more than the default share."""
    monkeypatch.setattr(plain, "available_bytes", lambda: 2 * 2**15 * sequence_bytes)
    hybrid = load_model(build_architecture(tmp_path, name), replace(OPTIONS, max_model_len=2**15)).hybrid
    assert hybrid.state_slots >= 32 or hybrid.window_pages >= 16 * window_span(20, 16)


def test_too_few_slots_get_a_warning(tmp_path, caplog):
    model = load_model(build_architecture(tmp_path, "qwen3.5"), replace(OPTIONS, kv_cache_bytes=2**18))
    assert f"only {model.hybrid.state_slots} requests" in caplog.text


def test_a_truncated_weight_file_is_refused(llama, tmp_path):
    checkpoint, file = edited(llama, tmp_path), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(SetupError, match="damaged"):
        load_model(checkpoint, OPTIONS)


def test_weights_keep_the_precision_of_their_file_whatever_the_configuration_says(llama, tmp_path):
    mislabelled, file = edited(llama, tmp_path), tmp_path / "model.safetensors"
    save_file({name: weight.float() * 1.001 for name, weight in load_file(file).items()}, file)
    exact, rounded = (load_model(mislabelled, replace(OPTIONS, dtype=dtype)) for dtype in ("float32", "bfloat16"))
    assert torch.equal(some_logits(load_model(mislabelled, OPTIONS)), some_logits(exact))
    assert not torch.equal(some_logits(rounded), some_logits(exact))


def test_tensors_of_a_rarer_type_are_not_rounded_to_the_commonest(llama, tmp_path):
    mixed, file = edited(llama, tmp_path), tmp_path / "model.safetensors"
    weights = load_file(file)
    save_file(weights | {name: weights[name].float() * 1.001 for name in weights if re.search("norm|gate", name)}, file)
    exact = load_model(mixed, replace(OPTIONS, dtype="float32"))
    assert torch.equal(some_logits(load_model(mixed, OPTIONS)), some_logits(exact))


def test_a_window_that_reaches_attention_but_no_mask_is_refused(tmp_path):
    checkpoint = build_checkpoint(tmp_path, "olmoe", num_experts=2, num_experts_per_tok=1, sliding_window=20)
    with pytest.raises(SetupError, match="sliding window; set --max-model-len 20"):
        load_model(checkpoint, OPTIONS)


def test_a_vocabulary_wider_than_the_logits_is_refused(tmp_path):
    checkpoint = build_checkpoint(tmp_path, vocab_size=260)
    del checkpoint.config["vocab_size"]  # As if 260 were the definition's default.
    with pytest.raises(SetupError, match="set vocab_size to 260"):
        load_model(checkpoint, OPTIONS)


@pytest.mark.parametrize(("free_pages", "pool_pages"), [(400, 100), (40, 16), (10**6, 256 * 16)])
def test_the_default_pool_is_a_share_of_free_memory_and_holds_a_sequence(llama, monkeypatch, free_pages, pool_pages):
    monkeypatch.setattr(plain, "available_bytes", lambda: free_pages * PAGE_BYTES)
    assert load_model(llama, OPTIONS).page_count == pool_pages


@pytest.mark.parametrize(
    "row", [Row([1], 0, [16], 1), Row([1], 0, [-1], 1), Row([1], 16, [0], 1), Row([1], 0, [0], 2), Row([], 0, [0], 0)]
)
def test_a_row_outside_the_pool_never_reaches_a_kernel(llama, row):
    model = load_model(llama, replace(OPTIONS, kv_cache_bytes=16 * PAGE_BYTES))
    with pytest.raises(ValueError, match="a row"):
        model.forward([row])


def test_running_out_of_memory_is_a_memory_error(llama):
    model = load_model(llama, OPTIONS)
    model.step = lambda batch: torch.empty(2**58)
    with pytest.raises(MemoryError):
        some_logits(model)


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C compiler"), ("false", "compiler failed"), ("cc '", "CC is not")]
)
def test_without_a_compiler_torch_serves_with_a_warning(llama, tmp_path, monkeypatch, caplog, compiler, reason):
    expected = some_logits(load_model(llama, OPTIONS))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    torch.testing.assert_close(some_logits(load_model(llama, OPTIONS)), expected, atol=1e-4, rtol=1e-4)
    assert reason in caplog.text


def test_built_kernels_need_no_compiler(llama, monkeypatch):
    load_model(llama, OPTIONS)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert isinstance(load_model(llama, OPTIONS).step, FusedStep)


def test_a_truncated_library_is_built_again(tmp_path, monkeypatch):
    flags = usable_sets(torch.cpu.get_capabilities())[0]
    whole = build.load_library(flags)._name
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "_compile", lambda flags, library: shutil.copy(whole, library))
    (tmp_path / "headrace").mkdir()
    os.truncate(shutil.copy(whole, tmp_path / "headrace"), 6000)
    assert build.load_library(flags).vector_lanes()


def test_kernels_that_fail_their_check_are_not_used(llama, monkeypatch, caplog):
    monkeypatch.setattr(backend, "kernels_match_torch", lambda kernels: False)
    assert not isinstance(load_model(llama, OPTIONS).step, FusedStep)
    assert "disagree with torch" in caplog.text


def test_a_llama_shape_that_changes_only_far_along_is_not_fused(tmp_path, monkeypatch):
    monkeypatch.setattr(mixers, "_query_growth", lambda module: None)  # As if the fused path did not know of it.
    rope = {"rope_type": "default", "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 128}
    checkpoint = build_checkpoint(tmp_path, "ministral3", head_dim=16, rope_parameters=rope)
    assert isinstance(load_model(checkpoint, replace(OPTIONS, max_model_len=128)).step, FusedStep)
    assert not isinstance(load_model(checkpoint, OPTIONS).step, FusedStep)
