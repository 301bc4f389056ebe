"""Runs a Llama-shaped decoder with its small operators fused: four matrix products and seven kernels a layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from triton import cdiv, next_power_of_2

from ..attention import Attend, AttentionLayer
from ..block_modules import BlockModule
from ..loading.stored import ReorderedInputs
from . import layer_kernels as kernels
from .tiling import ARITHMETIC

# By name, since in 16 bits a self-check cannot tell a look-alike's small difference from rounding.
_FAMILIES = {"granite", "llama", "mistral", "qwen2", "qwen3", "smollm3"}
_HEAD_BLOCK = 8
_GATE_BLOCK = 1024


class Joined(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def is_dense(decoder: Any) -> bool:
    is_in_floats = not any(isinstance(module, BlockModule | ReorderedInputs) for module in decoder.modules())
    return decoder.config.model_type in _FAMILIES and decoder.config.hidden_act == "silu" and is_in_floats


class FusedDecoder:
    def __init__(self, decoder: Any, device: torch.device) -> None:
        """Moves the projections that share an input to the device as one matrix, of which the modules keep views."""
        self._decoder = decoder
        self._joined = [
            (
                _join([layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj], device),
                _join([layer.mlp.gate_proj, layer.mlp.up_proj], device),
            )
            for layer in decoder.layers
        ]

    def run(self, shapes: Sequence[AttentionLayer], tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        decoder = self._decoder
        update = decoder.embed_tokens(tokens)
        # Granite scales what it adds to the residual stream: the embedding by one number, and the rest by another.
        scale = getattr(decoder, "embedding_multiplier", 1.0)
        hidden = torch.zeros_like(update)
        cosines, sines = (each[0].contiguous() for each in decoder.rotary_emb(update, positions[None]))
        for index, (layer, shape) in enumerate(zip(decoder.layers, shapes, strict=True)):
            query_key_value, gate_and_up = self._joined[index]
            hidden, normalized = add_and_normalize(hidden, update, layer.input_layernorm, scale)
            scale = getattr(layer, "residual_multiplier", 1.0)
            states = rotate(linear(normalized, *query_key_value), cosines, sines, layer.self_attn, shape)
            # Through the modules, which sum over tensor ranks where there are several.
            update = layer.self_attn.o_proj(attend(index, *states).flatten(1))
            hidden, normalized = add_and_normalize(hidden, update, layer.post_attention_layernorm, scale)
            update = layer.mlp.down_proj(gate(linear(normalized, *gate_and_up)))
        return add_and_normalize(hidden, update, decoder.norm, scale)[1]


def add_and_normalize(hidden: Tensor, update: Tensor, norm: Any, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    summed, normalized = torch.empty_like(hidden), torch.empty_like(hidden)
    count, width = hidden.shape
    block = next_power_of_2(width)
    kernels.add_and_normalize[(count,)](
        *(hidden, update, norm.weight, summed, normalized, float(scale), float(norm.variance_epsilon)),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        **ARITHMETIC,
    )
    return summed, normalized


def rotate(
    projected: Tensor, cosines: Tensor, sines: Tensor, attention: Any, shape: AttentionLayer
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, from their joint projection."""
    count, turned = len(projected), shape.heads + shape.kv_heads
    heads = projected.view(count, -1, shape.key_size)
    if not getattr(attention, "use_rope", True):  # Every fourth layer of SmolLM3.
        return heads[:, : shape.heads], heads[:, shape.heads : turned], heads[:, turned:]
    rotated = projected.new_empty(count, turned, shape.key_size)
    weights, epsilon = (None, None), 0.0
    if hasattr(attention, "q_norm"):
        weights, epsilon = (attention.q_norm.weight, attention.k_norm.weight), attention.q_norm.variance_epsilon
    kernels.rotate[count, cdiv(turned, _HEAD_BLOCK)](
        *(projected, cosines, sines, *weights, rotated, float(epsilon)),
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        HALF=shape.key_size // 2,
        HEAD_BLOCK=_HEAD_BLOCK,
        HALF_BLOCK=next_power_of_2(shape.key_size // 2),
        **ARITHMETIC,
    )
    return rotated[:, : shape.heads], rotated[:, shape.heads :], heads[:, turned:]


def gate(gate_and_up: Tensor) -> Tensor:
    count, width = len(gate_and_up), gate_and_up.shape[1] // 2
    gated = gate_and_up.new_empty(count, width)
    kernels.gate[count, cdiv(width, _GATE_BLOCK)](gate_and_up, gated, WIDTH=width, BLOCK=_GATE_BLOCK, **ARITHMETIC)
    return gated


def _join(linears: Sequence[nn.Linear], device: torch.device) -> Joined:
    def join(name: str) -> Tensor:
        parts = [getattr(each, name) for each in linears]
        whole = torch.cat([part.to(device) for part in parts])
        for each, view in zip(linears, whole.split([len(part) for part in parts]), strict=True):
            setattr(each, name, nn.Parameter(view, requires_grad=False))
        return whole

    return Joined(join("weight"), None if linears[0].bias is None else join("bias"))
