"""Quantized safetensors, against transformers on the weights that another reader expands from them."""

import logging
import random
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from headrace.schemas.errors import SetupError
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.cpu.fused.step import FusedStep
from headrace.stages.decode.model.load import choose_backend, load_share
from headrace.stages.decode.model.parallel.group import Group
from headrace.stages.decode.model.probe import paged_logits
from support.architectures import build_architecture, build_wrapper
from support.logits import random_tokens, reference, run_in_chunks
from support.quantized import copy_with, quantize, quantize_mxfp4
from support.quantized_formats import METHODS
from support.tiny import build_checkpoint

OPTIONS = ModelOptions(device="cpu", max_model_len=256, threads=1, compute_dtype="float32")
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("qwen2"), "qwen2", intermediate_size=96)


def assert_served_packed(quantized, expanded, caplog, *, is_fused=True):
    tokens = random_tokens(random.Random(0), 40)
    expected = reference(expanded)(tokens)
    with caplog.at_level(logging.INFO):
        fused, plain = (load_model(quantized, replace(OPTIONS, kernels=kernels)) for kernels in (True, False))
    assert isinstance(fused.step, FusedStep) == is_fused
    assert re.search(r"weights: .*MB of (Q\d_0|FP\d)", caplog.text)
    assert "stay packed" in caplog.text
    for model in (fused, plain):
        torch.testing.assert_close(run_in_chunks(model, [tokens], random.Random(1))[0], expected, atol=5e-4, rtol=1e-4)
    return tokens, expected


@pytest.mark.parametrize("method", METHODS)
def test_each_format_gives_the_logits_of_its_expanded_weights(qwen2, tmp_path, caplog, method):
    assert_served_packed(
        *quantize(qwen2, tmp_path, *METHODS[method]), caplog, is_fused=method != "gptq-activation-order"
    )


@pytest.mark.parametrize(("name", "method"), [("qwen3-moe", "awq"), ("qwen3.5-moe", "block-fp8"), ("lfm2", "w4a16")])
def test_experts_and_recurrent_layers_stay_packed_too(tmp_path, caplog, name, method):
    assert_served_packed(*quantize(build_architecture(tmp_path / "whole", name), tmp_path, *METHODS[method]), caplog)
    assert "cannot be packed" not in caplog.text


def test_gpt_oss_is_served_from_its_mxfp4_release(tmp_path, caplog):
    assert_served_packed(*quantize_mxfp4(build_architecture(tmp_path / "whole", "gpt-oss"), tmp_path), caplog)
    assert "MB of FP4" in caplog.text


def test_stacked_and_transposed_fp8_experts_are_served(tmp_path, caplog):
    (checkpoint, _), (write, settings) = build_wrapper(tmp_path / "whole", "qwen3_vl_moe"), METHODS["block-fp8"]
    stored = load_file(checkpoint.weight_files[0])
    expanded = dict(stored)
    for name in [each for each in stored if ".experts." in each]:
        parts, weights = zip(*map(write, stored[name].mT), strict=True)
        stored[name], stored[f"{name}_scale_inv"] = (torch.stack([each[key] for each in parts]).mT for key in parts[0])
        expanded[name] = torch.stack(weights).mT
    with caplog.at_level(logging.INFO):
        found = load_model(copy_with(checkpoint, tmp_path / "fp8", stored, quantization_config=settings), OPTIONS)
    assert "MB of FP8" in caplog.text
    expected = load_model(copy_with(checkpoint, tmp_path / "floats", expanded), OPTIONS)
    torch.testing.assert_close(*(paged_logits(each, [*range(8)]) for each in (found, expected)), atol=5e-4, rtol=1e-4)


def test_quantized_keys_and_values_of_layers_that_share_anothers_are_passed_over(tmp_path, caplog):
    checkpoint = build_architecture(tmp_path / "whole", "gemma4")
    weights = load_file(checkpoint.weight_files[0])
    unused = {f"model.layers.2.self_attn.{role}_proj.weight": torch.randn(32, 64) for role in "kv"}
    quantized, _ = quantize(copy_with(checkpoint, tmp_path / "more", weights | unused), tmp_path, *METHODS["w8a8"])
    assert isinstance(load_model(quantized, OPTIONS).step, FusedStep)


@pytest.mark.parametrize(("name", "method"), [("qwen3-moe", "awq"), ("ministral3", "gptq-activation-order")])
def test_what_tensor_ranks_cannot_share_out_is_refused(tmp_path, name, method):
    quantized, _ = quantize(build_architecture(tmp_path / "whole", name), tmp_path, *METHODS[method])
    options = replace(OPTIONS, tensor_parallel_size=2)
    with pytest.raises(SetupError, match="are not sharded; set --tensor-parallel-size 1"):
        load_share(quantized, choose_backend(quantized, options), options, Group(0, 2, torch.device("cpu")))


@pytest.mark.parametrize("method", ["awq", "block-fp8"])
def test_the_default_arithmetic_stays_close(qwen2, tmp_path, method):
    quantized, expanded = quantize(qwen2, tmp_path, *METHODS[method])
    tokens = random_tokens(random.Random(0), 40)
    (found,) = run_in_chunks(load_model(quantized, replace(OPTIONS, compute_dtype="auto")), [tokens], random.Random(1))
    expected = reference(expanded)(tokens)
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("method", "settings", "tensors", "message"),
    [
        ("awq", {"version": "gemv"}, {}, "AWQ's version 'gemv'"),
        ("awq", {}, {f"{UP}.scales": torch.ones(2, 5)}, "damaged: the tensors of .*up_proj. do not fit awq"),
        ("awq", {}, {f"{UP}.qzeros": None}, "damaged: the tensors of .*up_proj"),
        ("awq", {"quant_method": "fp8"}, {}, "a tensor of int32 in an unknown arrangement"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "GPTQ's layout 'marlin'"),
        ("gptq", {}, {f"{UP}.qweight": torch.zeros(6, 96, dtype=torch.int32)}, "weights of 3 bits"),
        ("w4a16", {}, {f"{UP}.weight_packed": torch.zeros(96, 32, dtype=torch.uint8)}, "NVFP4"),
        ("w4a16", {}, {f"{UP}.weight_scale": torch.ones(4, 96, 2)}, "quantized as one stack"),
        ("w4a16", {}, {"model.layers.0.mlp.down_proj.weight_scale": torch.ones(64, 2)}, "groups of unequal size"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, {}, "rotated weights"),
        ("block-fp8", {}, {f"{UP}.weight_scale_inv": None}, "float8_e4m3fn in an unknown arrangement"),
        ("block-fp8", {"quant_method": "modelopt"}, {}, "quantized with 'modelopt', which is not served"),
    ],
)
def test_what_cannot_be_read_is_refused_in_one_line(qwen2, tmp_path, method, settings, tensors, message):
    quantized, _ = quantize(qwen2, tmp_path, *METHODS[method])
    changed = {
        name: each for name, each in (load_file(quantized.weight_files[0]) | tensors).items() if each is not None
    }
    broken = copy_with(quantized, tmp_path / "broken", changed, quantization_config=METHODS[method][1] | settings)
    with pytest.raises(SetupError, match=message) as raised:
        load_model(broken, OPTIONS)
    assert "\n" not in str(raised.value)


def test_a_quantized_checkpoint_is_not_quantized_again(qwen2, tmp_path):
    with pytest.raises(SetupError, match="quantized already, as awq"):
        load_model(quantize(qwen2, tmp_path, *METHODS["awq"])[0], replace(OPTIONS, quantization="int4"))
