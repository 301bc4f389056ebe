"""The operations of attention and of recurrent layers, up to their output projections."""

from typing import Any

import torch

from ...recurrent.gated_delta import GatedDeltaNet
from ...recurrent.layer import Mixer
from ...recurrent.short_conv import ShortConv
from .. import bindings
from ..bindings import Activation, Attention, Recurrence
from .program import ABSENT, Columns, Program, RmsNorm, children_of, require, rms_norm

_OTHER_NAMES = {"out_proj": "o_proj", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}
_OF_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "v_norm"}


def attention(
    program: Program, module: Any, hidden: Columns, norm: RmsNorm, layer: Attention, rotations: Columns | None
) -> tuple[Columns, Any]:
    """Returns what the output projection takes, and that projection."""
    parts = {_OTHER_NAMES.get(name, name): child for name, child in children_of(module).items()}
    is_plain = {"q_proj", "o_proj"} <= parts.keys() <= _OF_ATTENTION and ("k_proj" in parts) != bool(layer.shares)
    require(is_plain, f"the attention {type(module).__name__}")
    size = layer.head_size
    widths = [layer.heads * size] + [layer.kv_heads * size] * (0 if layer.shares else 2)
    projections = [parts[name] for name in ("q_proj", "k_proj", "v_proj") if name in parts]
    projected = program.product(hidden, *projections, norm=norm)

    # Qwen3.5 gives a gate after each head's query. In Gemma 4, a layer without values takes its keys for them.
    columns = torch.arange(projected.width)
    own, others = columns.tensor_split([parts["q_proj"].out_features])
    queries, *gates = own.view(layer.heads, -1).split(size, 1)
    order = torch.cat([queries.flatten(), others.repeat(1 if "v_proj" in parts else 2), *map(torch.flatten, gates)])
    if not torch.equal(order, columns):
        projected = program.gather(projected, order)
    states, gate = projected.split(sum(widths), widths[0] if gates else 0)

    for name, heads in zip(("q_norm", "k_norm", "v_norm"), states.split(*widths), strict=False):
        if name in parts:
            program.normalize(heads, rms_norm(parts[name], size), in_place=True)
    if rotations and getattr(module, "use_rope", True):
        require(rotations.width <= size, "a rotary embedding that is wider than a head")
        program.add(bindings.ROTATE, states._replace(width=sum(widths[:2])), rotations, count=size)
    query, stored = states.split(widths[0], sum(widths[1:]))
    if growth := _query_growth(module):
        program.add(bindings.GROW, query, query, scale=growth[0], count=growth[1])
    if not layer.shares:
        program.add(bindings.STORE, ABSENT, stored, operand=layer)
    attended = program.add(bindings.ATTEND, program.new(query.width), query, operand=layer)
    return program.gate(gate, attended, Activation(bindings.SIGMOID)) if gates else attended, parts["o_proj"]


def _query_growth(module: Any) -> tuple[float, int] | None:
    """Ministral 3 enlarges its queries each time that the position passes a multiple of its original length."""
    rope = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
    if not rope.get("llama_4_scaling_beta") or rope.get("original_max_position_embeddings", 0) < 1:
        return None
    return rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]


def recurrent(
    program: Program, mixer: Mixer, hidden: Columns, norm: RmsNorm, described: Recurrence
) -> tuple[Columns, Any]:
    """As `attention`."""
    layer, parts, silu = mixer.layer, mixer.parts, Activation(bindings.SILU)

    def recur(inputs: Columns) -> Columns:
        return program.add(bindings.RECUR, program.new(layer.output_width), inputs, operand=described)

    if isinstance(mixer, ShortConv):
        before, after, values = program.product(hidden, parts.in_proj, norm=norm).split(*[layer.channels] * 3)
        return program.gate(after, recur(program.gate(before, values, Activation())), Activation()), parts.out_proj
    gated_norm = RmsNorm(parts.norm.weight, parts.norm.variance_epsilon)
    if isinstance(mixer, GatedDeltaNet):
        projected = program.product(hidden, *mixer.projections, norm=norm)
        projected = projected if mixer.order is None else program.gather(projected, mixer.order)
        inputs, gate = projected.split(layer.channels, layer.output_width)
        return program.gate(gate, program.normalize(recur(inputs), gated_norm, in_place=True), silu), parts.out_proj
    gate, inputs = program.product(hidden, parts.in_proj, norm=norm).split(layer.output_width, layer.channels)
    group = getattr(parts.norm, "group_size", 0)
    return program.normalize(
        program.gate(gate, recur(inputs), silu), gated_norm, group=group, in_place=True
    ), parts.out_proj
