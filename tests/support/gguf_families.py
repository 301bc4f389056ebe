"""The tensors and keys of a hybrid or a mixture of experts, arranged as llama.cpp's converter arranges them."""

import re

import numpy as np

from support.gguf_files import model_keys, paired

FILE_ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "granitemoehybrid": "granitehybrid",
    "nemotron_h": "nemotron_h_moe",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
# From the end of a parameter's name to the end of the tensor's. The first that fits is taken.
_NAMES = {
    r"(embed_tokens|embeddings)": "token_embd",
    r"lm_head": "output",
    r"model\.(norm|norm_f)": "output_norm",
    r"embedding_norm": "token_embd_norm",
    r"embed_tokens_per_layer": "per_layer_token_embd",
    r"per_layer_model_projection": "per_layer_model_proj",
    r"per_layer_projection_norm": "per_layer_proj_norm",
    r"per_layer_input_gate": "inp_gate",
    r"per_layer_projection": "proj",
    r"post_per_layer_input_norm": "post_norm",
    r"layer_scalar": "layer_output_scale.weight",
    r"(input_layernorm|operator_norm|\d+\.norm)": "attn_norm",
    r"(pre_feedforward_layernorm|ffn_norm)": "ffn_norm",
    r"pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    r"post_feedforward_layernorm(_\d|)": r"post_ffw_norm\1",
    r"post_attention_layernorm": "post_attention_norm",
    r"([qkv])_proj": r"attn_\1",
    r"([qk])_(layer)?norm": r"attn_\1_norm",
    r"(o_proj|self_attn\.out_proj)": "attn_output",
    r"sinks": "attn_sinks.weight",
    r"conv\.(conv|in_proj|out_proj)": r"shortconv.\1",
    r"in_proj_qkv": "attn_qkv",
    r"in_proj_z": "attn_gate",
    r"in_proj_a": "ssm_alpha",
    r"in_proj_b": "ssm_beta",
    r"(in|out)_proj": r"ssm_\1",
    r"(conv1d|norm)": r"ssm_\1",
    r"A_log": "ssm_a",
    r"D": "ssm_d",
    r"dt_bias": "ssm_dt.bias",
    r"experts\.(gate_up|up|down)_proj": r"ffn_\1_exps.weight",
    r"experts\.(gate_up|down)_proj_bias": r"ffn_\1_exps.bias",
    r"shared_experts?\.(gate|up|down)_proj": r"ffn_\1_shexp",
    r"shared_expert_gate": "ffn_gate_inp_shexp",
    r"input_linear": "ffn_gate_up_shexp",
    r"output_linear": "ffn_down_shexp",
    r"(expert_bias|e_score_correction_bias)": "exp_probs_b.bias",
    r"router\.scale": "ffn_gate_inp.scale",
    r"per_expert_scale": "ffn_down_exps.scale",
    r"(gate|router|router\.proj)": "ffn_gate_inp",
    r"(gate_proj|w1)": "ffn_gate",
    r"(up_proj|w3)": "ffn_up",
    r"(down_proj|w2)": "ffn_down",
}
_KEYS = {
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv conv_kernel",
    "ssm.state_size": "linear_key_head_dim mamba_d_state ssm_state_size",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads mamba_num_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}


def convert(config, parameters):
    """From transformers' configuration and its model's arrays, to the architecture, the keys and the tensors."""
    architecture, tensors = FILE_ARCHITECTURES[config["model_type"]], {}
    for parameter, array in parameters.items():
        if parameter != "lm_head.weight" or not config["tie_word_embeddings"]:
            tensors |= _arranged(architecture, config, _name(architecture, config, parameter), array)
    keys = {
        key: next((config[each] for each in fields.split() if config.get(each)), None) for key, fields in _KEYS.items()
    }
    heads = [array.shape[1] for name, array in tensors.items() if name.endswith("ssm_out.weight")]
    keys |= {"ssm.inner_size": max(heads, default=None), "block_count": len(config["layer_types"])}
    if architecture == "qwen35" or architecture == "qwen35moe":
        keys["rope.dimension_count"] = int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"])
        keys |= {"rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 4}
    elif architecture == "granitehybrid":
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
    elif architecture == "gemma4":
        keys |= _gemma4_keys(config, tensors)
    common = model_keys({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}} | config, architecture)
    return (
        architecture,
        common | {f"{architecture}.{key}": each for key, each in keys.items() if each is not None},
        tensors,
    )


def _name(architecture, config, parameter):
    stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", parameter).groups()
    name = next(found.expand(to) for end, to in _NAMES.items() if (found := re.search(rf"(?:^|\.){end}$", stem)))
    if architecture in ("qwen3moe", "granitehybrid"):
        name = name.replace("post_attention_norm", "ffn_norm")
    if architecture == "granitehybrid" and not config["num_local_experts"]:
        name = name.replace("_shexp", "")
    layer = re.search(r"layers\.(\d+)", parameter)
    return (f"blk.{layer[1]}." if layer else "") + name + suffix


def _arranged(architecture, config, name, array):
    if name.endswith(("conv.weight", "conv1d.weight")):
        array = array[:, 0]
    if name.endswith("ssm_a"):
        array = -np.exp(array)
    if architecture.startswith("qwen35"):
        array = array + 1 if "norm" in name and "ssm" not in name else _tiled(config, name, array)
    if architecture in ("granitehybrid", "nemotron_h_moe"):
        heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        array = paired(array, count) if (count := heads.get(name.split(".")[-2])) else array
        array = array[:, None] if name.endswith(("ssm_a", "ssm_d")) else array
    if architecture == "gpt-oss" and "_exps" in name:
        array = array.swapaxes(1, 2) if array.ndim == 3 else array
        array = np.concatenate([array[:, ::2], array[:, 1::2]], 1) if "gate_up" in name else array
    if "gate_up" in name and architecture != "gemma4":
        halves = np.split(array, 2, axis=int("_exps" in name))
        return {name.replace("gate_up", role): half for role, half in zip(("gate", "up"), halves, strict=True)}
    return {name: array}


def _tiled(config, name, array):
    """Value heads, which transformers groups by key head, take one from each key head in turn."""
    key_heads, heads, size = (
        config[f"linear_{each}"] for each in ("num_key_heads", "num_value_heads", "value_head_dim")
    )
    rows = {"attn_qkv": size, "ssm_conv1d": size, "attn_gate": size, "ssm_out": size}
    rows |= dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"], 1)
    if not (each := rows.get(name.split(".")[2] if name.startswith("blk") else "")):
        return array
    axis = int("ssm_out" in name)
    start = array.shape[axis] - heads * each
    order = start + np.arange(heads * each).reshape(key_heads, -1, each).swapaxes(0, 1).flatten()
    return array.take(np.concatenate([np.arange(start), order]), axis)


def _gemma4_keys(config, tensors):
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    sizes = [len(tensors[f"blk.{layer}.attn_q_norm.weight"]) for layer in range(2)]
    key_heads = [len(tensors[f"blk.{layer}.attn_k.weight"]) // sizes[layer] for layer in range(2)]
    # Its full layers rotate a part of each head. The file says so by dividing the other frequencies away.
    rotated = config["rope_parameters"]["full_attention"]["partial_rotary_factor"] * sizes[1] / 2
    tensors["rope_freqs.weight"] = np.where(np.arange(sizes[1] // 2) < rotated, 1, 1e30).astype(np.float32)
    return {
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [key_heads[not each] for each in sliding],
        "attention.key_length_swa": sizes[0],
        "attention.key_length": sizes[1],
        "rope.dimension_count": sizes[1],
    }
