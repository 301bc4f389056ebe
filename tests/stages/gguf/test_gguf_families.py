"""GGUF files of hybrids and of mixtures of experts give the models that they were made from."""

import logging
import random

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.cpu.fused.step import FusedStep
from support.architectures import ARCHITECTURES, build_architecture
from support.gguf_families import FILE_ARCHITECTURES, convert
from support.gguf_files import tokenizer_keys, write_arrays
from support.logits import random_tokens, reference, run_in_chunks

OPTIONS = ModelOptions(max_model_len=256, device="cpu", compute_dtype="float32", threads=1)
TOKENS = random_tokens(random.Random(0), 40)


def as_gguf(original, file, types="F32", change=lambda keys, tensors: None):
    model = AutoModelForCausalLM.from_pretrained(original.folder, dtype=torch.float32)
    kinds = getattr(model.config, "layer_types", None) or ["full_attention"] * model.config.num_hidden_layers
    arrays = {name: each.numpy() for name, each in model.state_dict().items()}
    architecture, keys, tensors = convert(model.config.to_dict() | {"layer_types": kinds}, arrays)
    change(keys, tensors)
    write_arrays(file, architecture, keys | tokenizer_keys(original), tensors, types)
    return Checkpoint.open(str(file), weights=True)


def logits_of(checkpoint):
    model = load_model(checkpoint, OPTIONS)
    assert isinstance(model.step, FusedStep)
    return run_in_chunks(model, [TOKENS], random.Random(0))[0]


@pytest.mark.parametrize("name", [name for name, (kind, _) in ARCHITECTURES.items() if kind in FILE_ARCHITECTURES])
def test_each_family_gives_the_originals_logits(tmp_path, name):
    original = build_architecture(tmp_path, name)
    found = logits_of(as_gguf(original, tmp_path / "model.gguf"))
    torch.testing.assert_close(found, reference(original)(TOKENS), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(("name", "kind", "held_as"), [("qwen3.5-moe", "Q8_0", "Q8_0"), ("gpt-oss", "MXFP4", "FP4")])
def test_quantized_experts_stay_packed(tmp_path, caplog, name, kind, held_as):
    original, rounded = build_architecture(tmp_path, name), {}

    def expand(keys, tensors):
        for key in [each for each in tensors if each.endswith("_exps.weight")]:
            packed = gguf.quantize(tensors[key].copy(), gguf.GGMLQuantizationType[kind])
            tensors[key] = rounded[key] = gguf.dequantize(packed, gguf.GGMLQuantizationType[kind])

    expected = logits_of(as_gguf(original, tmp_path / "floats.gguf", change=expand))
    with caplog.at_level(logging.INFO):
        found = logits_of(as_gguf(original, tmp_path / "packed.gguf", lambda key: kind if key in rounded else "F32"))
    assert f"MB of {held_as}" in caplog.text
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_count", 5, r"is damaged: .*has the shape \[4, "),
        ("expert_count", 10**9, "is damaged: .*expert_count"),
        ("expert_used_count", 5, "is damaged: .*expert_used_count"),
        ("ssm.group_count", 3, "4 recurrent heads in 3 groups"),
        ("ssm.state_size", 2**20, "is damaged: the tensor blk.0.attn_qkv.weight has the shape"),
        ("ssm.conv_kernel", None, "lacks the key 'qwen35moe.ssm.conv_kernel'"),
    ],
)
def test_wrong_sizes_are_refused(tmp_path, key, value, message):
    original = build_architecture(tmp_path, "qwen3.5-moe")
    with pytest.raises(SetupError, match=message):
        logits_of(
            as_gguf(original, tmp_path / "m.gguf", change=lambda keys, _: keys.update({f"qwen35moe.{key}": value}))
        )
