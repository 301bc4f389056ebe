"""Redirects transformers' attention layers to a paged KV cache, and defines the interface of such a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..progress import LAYERS_RUN
from .packing import PackedBatch

IMPLEMENTATION = "headrace"

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Given a layer's index, queries, keys and values (`[tokens, heads, size]`), caches the last two and attends."""


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None
    """How many positions a query sees, its own included."""
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """For each head, a score that takes part in the softmax and has no value."""


class PagedCache(Protocol):
    def begin(self, batch: PackedBatch) -> Attend:
        """Locate the batch's keys and values, once for all layers, and return the step's attention function."""


def values_per_token(layers: Sequence[AttentionLayer]) -> int:
    return sum(layer.kv_heads * (layer.key_size + layer.value_size) for layer in layers)


def run_decoder(decoder: nn.Module, tokens: Tensor, positions: Tensor, attend: Attend, layer_count: int) -> Tensor:
    """Return the final hidden state of every token, `[tokens, width]`."""
    order: Iterator[int] = iter(range(layer_count))
    return _call(decoder, tokens, positions, lambda query, key, value, _: attend(next(order), query, key, value))


def survey(decoder: nn.Module, device: torch.device) -> list[AttentionLayer]:
    """Record each layer's shape by running one token, because configurations name these sizes in many ways."""
    layers: list[AttentionLayer] = []

    def record(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        sinks = options.get("s_aux")
        layer = AttentionLayer(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_size=key.shape[2],
            value_size=value.shape[2],
            scale=options.get("scaling") or key.shape[2] ** -0.5,
            window=options.get("sliding_window"),
            soft_cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().float(),
        )
        layers.append(layer)
        return value.new_zeros(1, layer.heads, layer.value_size)

    zero = torch.zeros(1, dtype=torch.long, device=device)
    _call(decoder, zero, zero, record)
    return layers


_Handler = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def _call(decoder: nn.Module, tokens: Tensor, positions: Tensor, handler: _Handler) -> Tensor:
    output = decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False, paged_attention=handler)
    hidden: Tensor = output.last_hidden_state
    return hidden[0]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    paged_attention: _Handler,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("the layer brings an attention mask of its own")
    LAYERS_RUN.value += 1
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return paged_attention(query, key, value, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
