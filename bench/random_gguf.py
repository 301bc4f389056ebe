"""Writes a hybrid or a mixture of experts with random weights at real widths, as a Q4_K_M file, to measure speed on."""

import argparse

import _paths  # noqa: F401
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import MODEL

from headrace.stages.checkpoint import Checkpoint
from support.gguf_families import convert
from support.gguf_files import tokenizer_keys, write_arrays

SHAPES = {
    # Qwen3.5's layers and vocabulary, at 2 billion weights.
    "hybrid": AutoConfig.for_model(
        "qwen3_5_text",
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    ),
    # A quarter of the layers of Qwen3-30B-A3B.
    "experts": AutoConfig.for_model("qwen3_moe", num_hidden_layers=12, head_dim=128, max_position_embeddings=32768),
}


def type_of(name):
    if "ffn_gate_inp" in name or "conv" in name:
        return "F32"
    has_more_bits = ("attn_v" in name or "ffn_down" in name) and int(name.split(".")[1]) % 2
    return "Q6_K" if has_more_bits or name == "output.weight" else "Q4_K"


def array_for(name, shape, rng):
    """The large matrices become random blocks, so only their shape is needed."""
    if len(shape) == 1:
        return np.float32(rng.normal(name.endswith("norm.weight") * 0.5, 0.1, shape))
    if "conv" in name or name.endswith("mlp.gate.weight"):
        return np.float32(rng.normal(0, shape[-1] ** -0.5, shape))
    return np.broadcast_to(np.float32(0), shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file")
    args = parser.parse_args()
    config, rng = SHAPES[args.shape], np.random.default_rng(0)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    settings = {"layer_types": ["full_attention"] * config.num_hidden_layers} | config.to_dict()
    architecture, keys, tensors = convert(settings, {k: array_for(k, each.shape, rng) for k, each in weights.items()})
    keys[f"{architecture}.attention.value_length"] = config.head_dim
    keys |= tokenizer_keys(Checkpoint.open(MODEL)) | {"tokenizer.ggml.pre": "smollm"}
    # Words fill the vocabulary, since a server may pass over a token that has no text.
    more = range(len(keys["tokenizer.ggml.tokens"]), config.vocab_size)
    keys["tokenizer.ggml.tokens"] += [f"Ġword{number}" for number in more]
    keys["tokenizer.ggml.token_type"] += [1] * len(more)
    write_arrays(args.file, architecture, keys, tensors, type_of)


if __name__ == "__main__":
    main()
