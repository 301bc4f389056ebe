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
from support.architectures import build_architecture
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
