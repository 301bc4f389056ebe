"""The hybrids with Mamba2: Granite 4 and Nemotron-H."""

from collections.abc import Iterator

from ..faults import unsupported
from ..metadata import Metadata
from ..placement import Layer, Placement, paired_rows
from .common import Config, Family, expert_sizes, state_heads


def _mamba(layer: Layer, within: str) -> Iterator[Placement]:
    modules = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
    yield from layer.modules(modules, within)
    yield layer.tensor("ssm_a", f"{within}A_log", is_negated_exp=True)
    yield layer.tensor("ssm_d", f"{within}D")
    yield layer.tensor("ssm_dt.bias", f"{within}dt_bias")


def _attention(layer: Layer, config: Config, within: str) -> Iterator[Placement]:
    size, width = config["head_dim"], config["hidden_size"]
    for name, heads in (("q", config["num_attention_heads"]), ("k", config["num_key_value_heads"])):
        rows = paired_rows(heads, size)
        yield from layer.modules({f"attn_{name}": f"{name}_proj"}, within, shape=(heads * size, width), rows=rows)
    yield from layer.modules({"attn_v": "v_proj", "attn_output": "o_proj"}, within)


def _any_has(layers: list[Layer], name: str) -> bool:
    return any(layer.has(name) for layer in layers)


def _configure_granite(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    heads, groups, key_size, value_size = state_heads(keys)
    if heads * value_size % config["hidden_size"]:
        raise unsupported("its recurrent layers are no whole multiple of its width")
    experts = expert_sizes(keys, "num_local_experts") if _any_has(layers, "ffn_gate_inp.weight") else {}
    shared = keys.integer("expert_shared_feed_forward_length") if experts else config["intermediate_size"]
    return {
        "layer_types": ["mamba" if layer.has("ssm_a") else "attention" for layer in layers],
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": heads,
        "mamba_n_groups": groups,
        "mamba_d_state": key_size,
        "mamba_d_head": value_size,
        "mamba_d_conv": keys.integer("ssm.conv_kernel", most=64),
        "mamba_expand": heads * value_size // config["hidden_size"],
        "mamba_conv_bias": _any_has(layers, "ssm_conv1d.bias"),
        "attention_bias": _any_has(layers, "attn_q.bias"),
        "shared_intermediate_size": shared,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    } | experts


def _granite_layer(layer: Layer, config: Config) -> Iterator[Placement]:
    yield from layer.modules({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
    yield from _mamba(layer, "mamba.") if layer.has("ssm_a") else _attention(layer, config, "self_attn.")
    suffix = "_shexp" if config["num_local_experts"] else ""
    for role in ("gate", "up"):
        yield layer.tensor(f"ffn_{role}{suffix}.weight", f"shared_mlp.input_linear.weight:{role}")
    yield layer.tensor(f"ffn_down{suffix}.weight", "shared_mlp.output_linear.weight")
    if config["num_local_experts"]:
        yield layer.tensor("ffn_gate_inp.weight", "block_sparse_moe.router.weight")
        yield from layer.experts("block_sparse_moe.experts")


def _nemotron_kind(layer: Layer) -> str:
    kinds = {"ssm_a": "mamba", "attn_q.weight": "attention", "ffn_gate_inp.weight": "moe"}
    return next((kind for name, kind in kinds.items() if layer.has(name)), "mlp")


def _configure_nemotron(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    heads, groups, key_size, value_size = state_heads(keys)
    fields = {
        "layers_block_type": list(map(_nemotron_kind, layers)),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": heads,
        "n_groups": groups,
        "ssm_state_size": key_size,
        "mamba_head_dim": value_size,
        "conv_kernel": keys.integer("ssm.conv_kernel", most=64),
        "use_conv_bias": _any_has(layers, "ssm_conv1d.bias"),
    }
    if not _any_has(layers, "ffn_gate_inp.weight"):
        return fields
    if keys.integer("expert_group_count", 1, least=0) > 1:
        raise unsupported("it chooses its experts by groups")
    return (
        fields
        | expert_sizes(keys, "n_routed_experts")
        | {
            "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.integer("moe_latent_size", 0, least=0) or None,
            "norm_topk_prob": keys.flag("expert_weights_norm", True),
            "routed_scaling_factor": keys.positive("expert_weights_scale", 1.0),
        }
    )


def _nemotron_layer(layer: Layer, config: Config) -> Iterator[Placement]:
    yield layer.tensor("attn_norm.weight", "norm.weight")
    kind = _nemotron_kind(layer)
    if kind == "mamba":
        yield from _mamba(layer, "mixer.")
    elif kind == "attention":
        yield from _attention(layer, config, "mixer.")
    elif kind == "mlp":
        yield from layer.modules({"ffn_up": "up_proj", "ffn_down": "down_proj"}, "mixer.")
    else:
        yield layer.tensor("ffn_gate_inp.weight", "mixer.gate.weight")
        yield layer.tensor("exp_probs_b.bias", "mixer.gate.e_score_correction_bias")
        yield from layer.experts("mixer.experts")
        yield from layer.modules({"ffn_up_shexp": "up_proj", "ffn_down_shexp": "down_proj"}, "mixer.shared_experts.")
        if config["moe_latent_size"]:
            yield from layer.modules(
                {"ffn_latent_down": "fc1_latent_proj", "ffn_latent_up": "fc2_latent_proj"}, "mixer."
            )


_NEMOTRON_OUTSIDE = {"token_embd.weight": "model.embeddings.weight", "output_norm.weight": "model.norm_f.weight"}
GRANITE_HYBRID = Family(_configure_granite, _granite_layer)
NEMOTRON_H = Family(_configure_nemotron, _nemotron_layer, lambda entries, config: _NEMOTRON_OUTSIDE)
