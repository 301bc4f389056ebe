"""Saves a tiny checkpoint as a GGUF file, arranged as llama.cpp's converter arranges real ones."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from headrace.stages.checkpoint import Checkpoint

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_PAIRED = {"llama", "smollm3", "granite"}
_PLAIN_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The package cannot quantize to these. Each has the offsets of a block's float16 scales, and a size for them.
_RANDOM_BLOCKS = {
    "Q2_K": {80: 1e-2, 82: 1.5e-2},
    "Q3_K": {108: 3e-3},
    "Q4_K": {0: 4e-4, 2: 3e-3},
    "Q5_K": {0: 2e-4, 2: 3e-3},
    "Q6_K": {208: 1e-4},
    "IQ4_NL": {0: 2e-3},
    "IQ4_XS": {0: 1e-4},
}


def write_gguf(checkpoint, file, types="F32", *, keys=None, tensors=None, parts=1):
    """Write a checkpoint from `build_checkpoint` to `file`, and return the path of the first part.

    `types` is the matrices' type, such as "Q8_0", or a function from a matrix's name in the file to its type. K and IQ
    types get random blocks, so compare them with `.values()` and not with the checkpoint. `keys` and `tensors` replace
    or add entries by their names in the file, and None removes one.

    The format has no place for Mistral's window or Gemma's `query_pre_attn_scalar`: for equal logits, build those with
    no window, and with the scalar equal to `head_dim`.
    """
    architecture = _ARCHITECTURES.get(checkpoint.config["model_type"], checkpoint.config["model_type"])
    arrays = _without_none(_tensors(checkpoint, architecture) | (tensors or {}))
    fields = model_keys(checkpoint.config, architecture) | tokenizer_keys(checkpoint) | (keys or {})
    return write_arrays(file, architecture, fields, arrays, types, parts)


def write_arrays(file, architecture, fields, arrays, types="F32", parts=1):
    file = Path(file)
    writer = gguf.GGUFWriter(file, architecture, split_max_tensors=-(-len(arrays) // parts) if parts > 1 else 0)
    writer.kv_data[0].clear()
    for key, value in _without_none(fields).items():
        kind = GGUFValueType.UINT32 if type(value) is int and 0 <= value < 2**32 else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, GGUFValueType.INT64 if type(value) is int and value >= 2**32 else kind)
    rng = np.random.default_rng(0)
    for name, array in arrays.items():
        kind = GGMLQuantizationType["F32" if array.ndim == 1 else types(name) if callable(types) else types]
        if array.dtype == np.float32:
            writer.add_tensor(name, _pack(array, kind, rng), raw_dtype=kind)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(file)[0]


def build_gguf(checkpoint, file, types="F32", **changes):
    """As `write_gguf`, and open the result."""
    return Checkpoint.open(str(write_gguf(checkpoint, file, types, **changes)), weights=True)


def rebuilt_model(checkpoint):
    """Plain float32 transformers on the file's weights, as the `gguf` package expands them."""
    import torch
    from transformers import AutoModelForCausalLM

    from headrace.stages.decode.model.architecture import read_config

    model = AutoModelForCausalLM.from_config(read_config(checkpoint, 64), attn_implementation="eager")
    parameters = dict(model.named_parameters())
    assert parameters.keys() == checkpoint.gguf.tensors.keys()
    for name, tensor in checkpoint.gguf.tensors.items():
        parameters[name].data.copy_(torch.from_numpy(tensor.values()))
    return model.eval().requires_grad_(False)


def _without_none(entries):
    return {name: value for name, value in entries.items() if value is not None}


def _pack(array, kind, rng):
    if kind.name not in _RANDOM_BLOCKS:
        return gguf.quantize(np.ascontiguousarray(array), kind)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*array.shape[:-1], array.shape[-1] // values, size), np.uint8)
    for at, scale in _RANDOM_BLOCKS[kind.name].items():
        scales = rng.uniform(scale / 2, scale, (*blocks.shape[:-1], 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*array.shape[:-1], -1)


def paired(array, heads):
    half = len(array) // heads // 2
    return array[[row + part * half for row in range(len(array)) if row // half % 2 == 0 for part in (0, 1)]]


def _tensors(checkpoint, architecture):
    from safetensors.torch import load_file

    config = checkpoint.config
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    arrays = {}
    for parameter, tensor in load_file(checkpoint.weight_files[0]).items():
        array = tensor.float().numpy()
        if architecture in _PAIRED and (count := heads.get(parameter.split(".")[-2])):
            array = paired(array, count)
        if architecture.startswith("gemma") and parameter.endswith("norm.weight"):
            array = array + 1
        arrays[names.get_name(parameter, try_suffixes=(".weight", ".bias"))] = array
    return arrays


def model_keys(config, architecture):
    keys = {key: config.get(name) for name, key in _PLAIN_KEYS.items()}
    rope = config["rope_parameters"]
    keys["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    rope = rope.get("full_attention", rope)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if share := rope.get("partial_rotary_factor"):
        keys["rope.dimension_count"] = int(share * config["hidden_size"]) // config["num_attention_heads"]
    if architecture in ("gemma2", "gemma3"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def tokenizer_keys(checkpoint):
    spec, config = json.loads(checkpoint.tokenizer.to_str()), checkpoint.config
    texts = [checkpoint.tokenizer.id_to_token(token) for token in range(config["vocab_size"])]
    kinds = [TokenType.UNUSED if text is None else TokenType.NORMAL for text in texts]
    for each in spec["added_tokens"]:
        kinds[each["id"]] = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [text or f"[PAD{token}]" for token, text in enumerate(texts)],
        "token_type": list(map(int, kinds)),
        "merges": [" ".join(pair) for pair in spec["model"]["merges"]],
        "bos_token_id": config.get("bos_token_id"),
        "eos_token_id": min(checkpoint.vocabulary.end_tokens),
        "padding_token_id": config.get("pad_token_id"),
    }
    template = {"tokenizer.chat_template": checkpoint.chat_templates.get("default")}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template
