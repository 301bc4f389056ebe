"""Tiny checkpoints of the hybrids, of the mixtures of experts, and of the multimodal wrappers around them."""

from headrace.stages.checkpoint import Checkpoint
from support.tiny import build_checkpoint, randomized, text_settings, write_tokenizer

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False}
_GRANITE = {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 96,
    "residual_multiplier": 0.5,
    "embedding_multiplier": 2.0,
    "attention_multiplier": 0.2,
}
_NEMOTRON = {
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 30.0,
}
_GROWING_QUERIES = {"rope_type": "default", "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 32}
ARCHITECTURES = {
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_EXPERTS),
    "qwen3-next": ("qwen3_next", _DELTA_EXPERTS),
    "lfm2": ("lfm2", _LFM2),
    "lfm2-moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "granite4": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite4-moe": ("granitemoehybrid", _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "nemotron-h": ("nemotron_h", _NEMOTRON | {"layers_block_type": ["mamba", "mlp", "attention", "mamba"]}),
    "nemotron-h-moe": ("nemotron_h", _NEMOTRON | {"layers_block_type": ["mamba", "attention", "moe"]}),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _GROWING_QUERIES}),
    "gpt-oss": ("gpt_oss", {}),
}


def build_architecture(folder, name, **config):
    model_type, settings = ARCHITECTURES[name]
    return build_checkpoint(folder, model_type, **{"intermediate_size": 96} | settings | config)


_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_THREE_POSITIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _THREE_POSITIONS}
# Each has its text model's type and settings, and the settings of its vision model.
WRAPPERS = {
    "qwen3_5": (*ARCHITECTURES["qwen3.5"], _QWEN_VISION),
    "qwen3_5_moe": (*ARCHITECTURES["qwen3.5-moe"], _QWEN_VISION),
    "qwen3_vl": ("qwen3_vl_text", _QWEN3_VL, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe_text",
        _QWEN3_VL | _EXPERTS | {"moe_intermediate_size": 96},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "gemma3": (
        "gemma3_text",
        {"final_logit_softcapping": None, "query_pre_attn_scalar": 16},
        _VISION | {"image_size": 32, "patch_size": 2},
    ),
    "gemma4": (*ARCHITECTURES["gemma4"], _VISION | {"head_dim": 8, "position_embedding_size": 4}),
    "mistral3": ("mistral", {"sliding_window": None}, _VISION | {"model_type": "pixtral", "head_dim": 8}),
}


def build_wrapper(folder, name, **config):
    """Returns the checkpoint, and transformers' whole model in float32."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForImageTextToText

    model_type, text, vision = WRAPPERS[name]
    text_config = text_settings(model_type, **text | config).to_dict()
    settings = AutoConfig.for_model(name, text_config=text_config, vision_config=vision)
    model = randomized(lambda: AutoModelForImageTextToText.from_config(settings, attn_implementation="eager"), seed=0)
    model.save_pretrained(folder)
    if name == "qwen3_vl_moe":  # Its releases hold the experts transposed.
        weights = load_file(file := folder / "model.safetensors")
        save_file({key: each.mT.contiguous() if ".experts." in key else each for key, each in weights.items()}, file)
    write_tokenizer(folder)
    return Checkpoint.open(str(folder), weights=True), model.to(torch.float32).eval().requires_grad_(False)
