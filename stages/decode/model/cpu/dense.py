"""Runs every layer of a decoder in one call to the C kernels, if each has RMS norms, attention and a gated MLP."""

from ctypes import pointer
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...progress import LAYERS_RUN
from ..packing import PackedBatch
from .bindings import (
    GELU_TANH,
    SCRATCH_BYTES,
    SILU,
    Attention,
    DenseDecoder,
    DenseLayer,
    DenseStep,
    Kernels,
    Norm,
    Rotary,
    address,
)
from .cache import KernelCache, TokenTable
from .linear import PackedLinear

_PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_NORMS = ["input_layernorm", "post_attention_layernorm"]
_HEAD_NORMS = ["self_attn.q_norm", "self_attn.k_norm"]
# With these, as in Gemma 2 and 3, `post_attention_layernorm` is of attention's output and not of the MLP's input.
_MLP_NORMS = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
_PARTS = {"", "self_attn", "mlp", "mlp.act_fn", *_PROJECTIONS, *_NORMS}
_SHAPES = [{*_PARTS, *heads, *mlp} for heads in ((), _HEAD_NORMS) for mlp in ((), _MLP_NORMS)]


def has_dense_shape(decoder: Any, cache: KernelCache) -> bool:
    """Whether the decoder has the modules and sizes that the kernels need. A self-check then compares the results."""
    if {name for name, _ in decoder.named_children()} != {"embed_tokens", "layers", "norm", "rotary_emb"}:
        return False
    if not _is_rms_norm(decoder.norm, decoder.config.hidden_size) or len(decoder.layers) != len(cache.attentions):
        return False
    head_sizes = {each.head_size for each in cache.attentions}
    head_sizes |= {2 * len(getattr(decoder.rotary_emb, f"{each}inv_freq", ())) for each in _rotary_prefixes(decoder)}
    return len(head_sizes) == 1 and all(
        _is_dense(layer, attention, decoder.config.hidden_size)
        for layer, attention in zip(decoder.layers, cache.attentions, strict=True)
    )


def _is_dense(layer: nn.Module, attention: Attention, width: int) -> bool:
    parts: dict[str, Any] = dict(layer.named_modules())
    if parts.keys() not in _SHAPES or _gate(parts["mlp.act_fn"]) is None:
        return False
    if not all(isinstance(parts[name], PackedLinear) for name in _PROJECTIONS):
        return False
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    inner = parts["mlp.down_proj"].in_features
    shapes = [(width, queries), (width, keys), (width, keys), (queries, width), *[(width, inner)] * 2, (inner, width)]
    norm_sizes = dict.fromkeys(_NORMS + _MLP_NORMS, width) | dict.fromkeys(_HEAD_NORMS, attention.head_size)
    return shapes == [(parts[name].in_features, parts[name].out_features) for name in _PROJECTIONS] and all(
        _is_rms_norm(parts[name], size) for name, size in norm_sizes.items() if name in parts
    )


def _is_rms_norm(module: Any, size: int) -> bool:
    return _epsilon(module) is not None and getattr(getattr(module, "weight", None), "shape", None) == (size,)


def _epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _gate(activation: nn.Module) -> int | None:
    """Identify the activation function by its outputs, because models give it many names."""
    inputs = torch.linspace(-4, 4, 9)
    known = {SILU: functional.silu(inputs), GELU_TANH: functional.gelu(inputs, approximate="tanh")}
    return next((gate for gate, values in known.items() if torch.allclose(activation(inputs), values, atol=1e-6)), None)


def _rotary_prefixes(decoder: Any) -> list[str]:
    """The prefix of each layer's rotary buffers. Gemma 3 has separate frequencies for each kind of layer."""
    kinds = getattr(decoder.config, "layer_types", None)
    if hasattr(decoder.rotary_emb, "inv_freq") or not kinds:
        return [""] * len(decoder.layers)
    return [f"{kind}_" for kind in kinds]


class FusedStep:
    def __init__(self, kernels: Kernels, decoder: Any, cache: KernelCache) -> None:
        self._kernels = kernels
        self._decoder, self._cache = decoder, cache  # They own the memory that the description points to.
        self._norm_weights: list[Tensor] = []
        self._embedding_scale: float = getattr(decoder, "embedding_multiplier", 1.0)
        prefixes = _rotary_prefixes(decoder)
        distinct = sorted(set(prefixes))
        rotaries = [
            Rotary(
                address(getattr(decoder.rotary_emb, f"{prefix}inv_freq")),
                getattr(decoder.rotary_emb, f"{prefix}attention_scaling", 1.0),
            )
            for prefix in distinct
        ]
        layers = list(map(self._describe, decoder.layers, cache.attentions, map(distinct.index, prefixes)))
        self._description = DenseDecoder(
            layers=(DenseLayer * len(layers))(*layers),
            rotaries=(Rotary * len(rotaries))(*rotaries),
            layer_count=len(layers),
            rotary_count=len(rotaries),
            final_norm=self._norm(decoder.norm),
            layers_run=pointer(LAYERS_RUN),
        )
        # No product of a layer reads or writes rows wider than this.
        widest = max(
            *(module.packed.depth for module in decoder.modules() if isinstance(module, PackedLinear)),
            *((each.heads + 2 * each.kv_heads) * each.head_size for each in cache.attentions),
        )
        self._row_widths = [len(rotaries) * cache.attentions[0].head_size, widest, widest, widest * SCRATCH_BYTES // 4]
        self._room = torch.empty(0)

    def __call__(self, batch: PackedBatch) -> Tensor:
        count = len(batch.tokens)
        hidden: Tensor = self._decoder.embed_tokens(torch.from_numpy(np.array(batch.tokens, np.int64)))
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale
        table, outputs = TokenTable(batch), np.array(batch.outputs, np.int64)
        # The room is kept between steps, because fresh memory of this size is faulted in page by page.
        if len(self._room) < count * sum(self._row_widths):
            self._room = torch.empty(count * sum(self._row_widths))
        starts = np.cumsum([0, *self._row_widths[:-1]]) * count * self._room.itemsize + self._room.data_ptr()
        buffers = [table.address, outputs.ctypes.data, address(hidden), *starts.tolist()]
        self._kernels.library.dense_step(
            self._description, DenseStep(count, len(outputs), self._kernels.fast, *buffers)
        )
        return hidden[: len(outputs)]

    def _describe(self, layer: Any, attention: Attention, rotary: int) -> DenseLayer:
        projections, mlp = layer.self_attn, layer.mlp
        mlp_norm = getattr(layer, "pre_feedforward_layernorm", None)
        return DenseLayer(
            attention_norm=self._norm(layer.input_layernorm),
            query_norm=self._norm(getattr(projections, "q_norm", None)),
            key_norm=self._norm(getattr(projections, "k_norm", None)),
            attention_output_norm=self._norm(mlp_norm and layer.post_attention_layernorm),
            mlp_norm=self._norm(mlp_norm or layer.post_attention_layernorm),
            mlp_output_norm=self._norm(getattr(layer, "post_feedforward_layernorm", None)),
            query_key_value=(projections.q_proj.matrix, projections.k_proj.matrix, projections.v_proj.matrix),
            output=projections.o_proj.matrix,
            gate_up=(mlp.gate_proj.matrix, mlp.up_proj.matrix),
            down=mlp.down_proj.matrix,
            attention=pointer(attention),
            rotary=rotary if getattr(projections, "use_rope", True) else -1,
            gate=_gate(mlp.act_fn),
            residual_scale=getattr(layer, "residual_multiplier", 1.0),
        )

    def _norm(self, module: Any) -> Norm:
        if module is None:
            return Norm()
        # Gemma's norms multiply by 1 + weight. A row of ones shows which kind this is.
        gains = module(torch.ones_like(module.weight))
        adds_one = (gains - module.weight).mean() > 0.5
        self._norm_weights.append(module.weight + 1 if adds_one else module.weight)
        return Norm(address(self._norm_weights[-1]), _epsilon(module))
