"""Qwen3's mixture of experts, and the hybrids with a gated delta net: Qwen3.5 and Qwen3-Next."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..metadata import Metadata
from ..placement import Layer, Placement
from .common import Config, Family, expert_sizes, state_heads

_HEAD_NORMS = {"attn_q_norm": "q_norm", "attn_k_norm": "k_norm"}


def _configure_experts(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    inner = keys.integer("expert_feed_forward_length")
    return expert_sizes(keys) | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _routed(layer: Layer) -> Iterator[Placement]:
    yield layer.tensor("ffn_gate_inp.weight", "mlp.gate.weight")
    yield from layer.experts("mlp.experts")


def _qwen3_layer(layer: Layer, config: Config) -> Iterator[Placement]:
    yield from layer.modules({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"})
    yield from layer.attention()
    yield from layer.modules(_HEAD_NORMS, "self_attn.")
    yield from _routed(layer)


def _configure_hybrid(keys: Metadata, layers: list[Layer], config: Config) -> Config:
    heads, key_heads, key_size, value_size = state_heads(keys)
    fields = {
        "layer_types": ["linear_attention" if layer.has("ssm_a") else "full_attention" for layer in layers],
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel", most=64),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
    }
    if config["model_type"] == "qwen3_5_text":
        return fields
    shared = keys.integer("expert_shared_feed_forward_length")
    return fields | _configure_experts(keys, layers, config) | {"shared_expert_intermediate_size": shared}


def _hybrid_layer(layer: Layer, config: Config, *, tiled: bool) -> Iterator[Placement]:
    norms = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    yield from layer.modules(norms, shift=1.0)
    if layer.has("ssm_a"):
        yield from _delta_net(layer, config, tiled=tiled)
    else:
        yield from layer.attention()
        yield from layer.modules(_HEAD_NORMS, "self_attn.", shift=1.0)
    if "num_experts" not in config:
        yield from layer.mlp("mlp.")
        return
    yield from _routed(layer)
    yield from layer.mlp("mlp.shared_expert.", "_shexp")
    yield layer.tensor("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight")


def _delta_net(layer: Layer, config: Config, *, tiled: bool) -> Iterator[Placement]:
    """Qwen3.5's files take one value head from each key head in turn, where transformers groups them by key head."""
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    key_size, size, width = config["linear_key_head_dim"], config["linear_value_head_dim"], config["hidden_size"]
    keys, values, group = 2 * key_heads * key_size, heads * size, heads // key_heads

    def by_head(start: int, rows: int) -> NDArray[np.intp]:
        stored = start + np.arange(heads * rows)
        return stored.reshape(group, key_heads, rows).swapaxes(0, 1).flatten() if tiled else stored

    def channels() -> NDArray[np.intp]:
        return np.concatenate([np.arange(keys), by_head(keys, size)])

    def interleaved(widths: list[int], parts: slice) -> NDArray[np.intp]:
        """Qwen3-Next gives all of one key head's parts before the next head's."""
        split = np.split(np.arange(key_heads * sum(widths)).reshape(key_heads, -1), np.cumsum(widths[:-1]), 1)
        return np.concatenate([each.flatten() for each in split[parts]])

    def place(name: str, parameter: str, shape: tuple[int, ...], rows: object = None, **more: object) -> Placement:
        return layer.tensor(name, f"linear_attn.{parameter}", shape=shape, rows=rows, **more)

    # Converters have stored the projections apart, joined, or as Qwen3-Next has them.
    qkv, gate, both = "in_proj_qkv.weight", "in_proj_z.weight", (keys + 2 * values, width)
    if layer.has("ssm_in.weight"):
        widths = [key_size, key_size, group * size, group * size]
        yield place("ssm_in.weight", qkv, both, partial(interleaved, widths, slice(3)))
        yield place("ssm_in.weight", gate, both, partial(interleaved, widths, slice(3, 4)))
    elif layer.has("attn_qkv_gate.weight"):
        yield place("attn_qkv_gate.weight", qkv, both, channels)
        yield place("attn_qkv_gate.weight", gate, both, partial(by_head, keys + values, size))
    else:
        yield place("attn_qkv.weight", qkv, (keys + values, width), channels)
        yield place("attn_gate.weight", gate, (values, width), partial(by_head, 0, size))
    for at, (name, parameter) in enumerate({"ssm_beta": "in_proj_b.weight", "ssm_alpha": "in_proj_a.weight"}.items()):
        if layer.has("ssm_ba.weight"):
            rows = partial(interleaved, [group, group], slice(at, at + 1))
            yield place("ssm_ba.weight", parameter, (2 * heads, width), rows)
        elif layer.has("ssm_beta_alpha.weight"):
            yield place("ssm_beta_alpha.weight", parameter, (2 * heads, width), partial(by_head, at * heads, 1))
        else:
            yield place(f"{name}.weight", parameter, (heads, width), partial(by_head, 0, 1))
    yield place("ssm_conv1d.weight", "conv1d.weight", (keys + values, config["linear_conv_kernel_dim"]), channels)
    yield place("ssm_a", "A_log", (heads,), partial(by_head, 0, 1), is_negated_exp=True)
    yield place("ssm_dt.bias", "dt_bias", (heads,), partial(by_head, 0, 1))
    yield place("ssm_norm.weight", "norm.weight", (size,))
    order = (lambda: by_head(0, size).argsort()) if tiled and group > 1 else None
    yield place("ssm_out.weight", "out_proj.weight", (width, values), input_order=order)


QWEN3_MOE = Family(_configure_experts, _qwen3_layer)
QWEN3_5 = Family(_configure_hybrid, partial(_hybrid_layer, tiled=True))
QWEN3_NEXT = Family(_configure_hybrid, partial(_hybrid_layer, tiled=False))
