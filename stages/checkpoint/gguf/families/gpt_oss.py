"""GPT-OSS."""

from collections.abc import Iterator

from ..metadata import Metadata
from ..placement import Layer, Placement
from .common import Config, Family, expert_sizes


def _configure(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":
        rope = rope | {"truncate": keys.flag("rope.scaling.yarn_truncate", False)}  # Older files leave it out.
    inner = keys.integer("expert_feed_forward_length")
    return expert_sizes(keys, "num_local_experts") | {"intermediate_size": inner, "rope_parameters": rope}


def _layer(layer: Layer, config: Config) -> Iterator[Placement]:
    yield from layer.modules({"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"})
    yield from layer.attention()
    yield layer.tensor("attn_sinks.weight", "self_attn.sinks")
    yield from layer.modules({"ffn_gate_inp": "mlp.router"})
    yield from layer.experts("mlp.experts")


GPT_OSS = Family(_configure, _layer)
