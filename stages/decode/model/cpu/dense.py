"""Runs every layer of a Llama-shaped decoder in one call to the C kernels."""

from ctypes import CDLL
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..packing import PackedBatch
from .bindings import Attention, DenseDecoder, DenseLayer, DenseStep, Norm, address
from .cache import KernelCache, TokenTable
from .linear import PackedLinear

_PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_NORMS = ["input_layernorm", "post_attention_layernorm"]
_HEAD_NORMS = ["self_attn.q_norm", "self_attn.k_norm"]
_PARTS = {"", "self_attn", "mlp", "mlp.act_fn", *_PROJECTIONS, *_NORMS}


def has_dense_shape(decoder: Any, cache: KernelCache) -> bool:
    """Whether the parts are there, in sizes that are safe to run. Only a trial shows that they are used alike."""
    if {name for name, _ in decoder.named_children()} != {"embed_tokens", "layers", "norm", "rotary_emb"}:
        return False
    if not _is_rms_norm(decoder.norm, decoder.config.hidden_size):
        return False
    frequencies = getattr(decoder.rotary_emb, "inv_freq", ())
    return len(decoder.layers) == len(cache.attentions) and all(
        attention.head_size == 2 * len(frequencies) and _is_dense(layer, attention, decoder.config.hidden_size)
        for layer, attention in zip(decoder.layers, cache.attentions, strict=True)
    )


def _is_dense(layer: nn.Module, attention: Attention, width: int) -> bool:
    parts: dict[str, Any] = dict(layer.named_modules())
    if parts.keys() not in (_PARTS, {*_PARTS, *_HEAD_NORMS}):
        return False
    if not all(isinstance(parts[name], PackedLinear) for name in _PROJECTIONS):
        return False
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    inner = parts["mlp.down_proj"].in_features
    shapes = [(width, queries), (width, keys), (width, keys), (queries, width), *[(width, inner)] * 2, (inner, width)]
    norm_sizes = dict.fromkeys(_NORMS, width) | dict.fromkeys(_HEAD_NORMS, attention.head_size)
    return shapes == [(parts[name].in_features, parts[name].out_features) for name in _PROJECTIONS] and all(
        _is_rms_norm(parts[name], size) for name, size in norm_sizes.items() if name in parts
    )


def _is_rms_norm(module: Any, size: int) -> bool:
    return hasattr(module, "variance_epsilon") and hasattr(module, "weight") and module.weight.shape == (size,)


class FusedStep:
    def __init__(self, kernels: CDLL, decoder: Any, cache: KernelCache) -> None:
        self._kernels = kernels
        self._decoder, self._cache = decoder, cache  # They own the memory that the description points to.
        self._description = DenseDecoder(
            layers=(DenseLayer * len(decoder.layers))(*map(_describe, decoder.layers, cache.attentions)),
            layer_count=len(decoder.layers),
            frequencies=address(decoder.rotary_emb.inv_freq),
            rotary_scale=getattr(decoder.rotary_emb, "attention_scaling", 1.0),
            final_norm=_norm(decoder.norm),
        )
        # No product of a layer reads or writes rows wider than this.
        self._widest = max(
            *(module.depth for module in decoder.modules() if isinstance(module, PackedLinear)),
            *((each.heads + 2 * each.kv_heads) * each.head_size for each in cache.attentions),
        )

    def __call__(self, batch: PackedBatch) -> Tensor:
        hidden: Tensor = self._decoder.embed_tokens(torch.from_numpy(np.array(batch.tokens, np.int64)))
        table, outputs = TokenTable(batch), np.array(batch.outputs, np.int64)
        room = hidden.new_empty(4, len(batch.tokens), self._widest)
        buffers = [address(hidden), *range(room.data_ptr(), room.data_ptr() + room.nbytes, room.nbytes // 4)]
        step = DenseStep(len(batch.tokens), len(outputs), table.address, outputs.ctypes.data, *buffers)
        self._kernels.dense_step(self._description, step)
        return hidden[: len(outputs)]


def _describe(layer: Any, attention: Attention) -> DenseLayer:
    projections, mlp = layer.self_attn, layer.mlp
    return DenseLayer(
        attention_norm=_norm(layer.input_layernorm),
        query_norm=_norm(getattr(projections, "q_norm", None)),
        key_norm=_norm(getattr(projections, "k_norm", None)),
        mlp_norm=_norm(layer.post_attention_layernorm),
        query_key_value=(projections.q_proj.matrix, projections.k_proj.matrix, projections.v_proj.matrix),
        output=projections.o_proj.matrix,
        gate_up=(mlp.gate_proj.matrix, mlp.up_proj.matrix),
        down=mlp.down_proj.matrix,
        attention=attention,
    )


def _norm(module: Any) -> Norm:
    return Norm() if module is None else Norm(address(module.weight), module.variance_epsilon)
