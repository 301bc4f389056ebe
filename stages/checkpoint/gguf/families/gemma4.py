"""Gemma 4, whose sliding and full layers differ in their heads, and whose last layers may have no keys and values."""

from collections.abc import Iterator, Mapping

from ..faults import damaged
from ..header import TensorEntry
from ..metadata import Metadata
from ..placement import Layer, Placement
from .common import Config, Family, expert_sizes

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OF_EXPERTS = {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_OF_LAYER_INPUTS = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_OUTSIDE = {
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}


def _configure(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    kinds, depth = config["layer_types"], len(layers)
    if "full_attention" not in kinds or "sliding_attention" not in kinds:
        raise damaged("it lacks full or sliding layers")
    full, sliding = kinds.index("full_attention"), kinds.index("sliding_attention")
    key_heads, inner = (keys.for_each(key, depth) for key in ("attention.head_count_kv", "feed_forward_length"))
    fields = {
        "head_dim": keys.integer("attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": key_heads[sliding],
        "num_global_key_value_heads": key_heads[full],
        "attention_k_eq_v": not layers[full].has("attn_v.weight"),
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0, least=0, most=depth - 1),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": layers[0].has("ffn_gate_inp.weight"),
    }
    if fields["enable_moe_block"]:
        fields["num_experts"], fields["top_k_experts"] = expert_sizes(keys).values()
        fields["moe_intermediate_size"] = keys.integer("expert_feed_forward_length")
    return fields


def _layer(layer: Layer, config: Config) -> Iterator[Placement]:
    yield from layer.modules(_NORMS)
    yield from layer.modules({"attn_q": "q_proj", "attn_q_norm": "q_norm", "attn_output": "o_proj"}, "self_attn.")
    is_sharing = layer.number >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    for name, module in {"attn_k": "k_proj", "attn_k_norm": "k_norm", "attn_v": "v_proj"}.items():
        if layer.has(f"{name}.weight"):  # Some files have these for the layers that do not use them.
            yield layer.tensor(f"{name}.weight", None if is_sharing else f"self_attn.{module}.weight")
    yield from layer.mlp("mlp.")
    yield layer.tensor("layer_output_scale.weight", "layer_scalar")
    if config["hidden_size_per_layer_input"]:
        yield from layer.modules(_OF_LAYER_INPUTS)
    if config["enable_moe_block"]:
        yield from layer.modules(_OF_EXPERTS)
        yield layer.tensor("ffn_gate_inp.scale", "router.scale")
        yield layer.tensor("ffn_down_exps.scale", "router.per_expert_scale")
        yield from layer.experts("experts")


def _outside(entries: Mapping[str, TensorEntry], config: Config) -> Mapping[str, str | None]:
    return _OUTSIDE if config["hidden_size_per_layer_input"] else {}


GEMMA4 = Family(_configure, _layer, _outside)
