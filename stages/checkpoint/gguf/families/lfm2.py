"""LFM2, dense and with experts."""

from collections.abc import Iterator

from ..metadata import Metadata
from ..placement import Layer, Placement
from .common import Config, Family, expert_sizes


def _configure(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    fields = {
        "layer_types": ["conv" if layer.has("shortconv.conv.weight") else "full_attention" for layer in layers],
        "conv_L_cache": keys.integer("shortconv.l_cache", most=64),
        "conv_bias": any(layer.has("shortconv.conv.bias") for layer in layers),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,  # The file has the width after that adjustment.
    }
    if config["model_type"] == "lfm2":
        return fields
    fields["moe_intermediate_size"] = keys.integer("expert_feed_forward_length")
    fields["num_dense_layers"] = keys.integer("leading_dense_block_count", 0, least=0)
    fields["routed_scaling_factor"] = keys.positive("expert_weights_scale", 1.0)
    return fields | expert_sizes(keys) | {"use_expert_bias": any(layer.has("exp_probs_b.bias") for layer in layers)}


def _layer(layer: Layer, config: Config) -> Iterator[Placement]:
    yield from layer.modules({"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"})
    if layer.has("shortconv.conv.weight"):
        yield from layer.modules({f"shortconv.{name}": name for name in ("conv", "in_proj", "out_proj")}, "conv.")
    else:
        yield from layer.attention(output="out_proj")
        yield from layer.modules({"attn_q_norm": "q_layernorm", "attn_k_norm": "k_layernorm"}, "self_attn.")
    if "num_experts" not in config or layer.number < config["num_dense_layers"]:
        yield from layer.modules({"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}, "feed_forward.")
        return
    yield layer.tensor("ffn_gate_inp.weight", "feed_forward.gate.weight")
    yield from layer.experts("feed_forward.experts")
    if config["use_expert_bias"]:
        yield layer.tensor("exp_probs_b.bias", "feed_forward.expert_bias")


_FINAL_NORM = {"output_norm.weight": None, "token_embd_norm.weight": "model.embedding_norm.weight"}
LFM2 = Family(_configure, _layer, lambda entries, config: _FINAL_NORM)
