"""Redirects transformers' attention layers to a paged KV cache, and defines the interface of such a cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..progress import LAYERS_RUN
from .packing import PackedBatch
from .recurrent.layer import Recur, RecurrentLayer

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
    shares: int | None = None
    """The index of an earlier layer whose keys and values this one reads, in place of having its own."""
    window_pages: int = 0
    """For a sliding layer, the size of the pool that such layers have to themselves. With 0 it uses the main pool."""


class PagedCache(Protocol):
    def begin(self, batch: PackedBatch) -> Attend:
        """Locate the batch's keys and values, once for all layers, and return the step's attention function."""


def values_per_token(layers: Sequence[AttentionLayer]) -> int:
    return sum(layer.kv_heads * (layer.key_size + layer.value_size) for layer in layers if layer.shares is None)


def widest_window(layers: Sequence[AttentionLayer]) -> int:
    return max(layer.window or 0 for layer in layers)


def window_pool_size(layers: Sequence[AttentionLayer]) -> int:
    return max(layer.window_pages for layer in layers)


def run_decoder(
    decoder: nn.Module, tokens: Tensor, positions: Tensor, attend: Attend, layer_count: int, recur: Recur | None = None
) -> Tensor:
    """Return the final hidden state of every token, `[tokens, width]`."""
    order: Iterator[int] = iter(range(layer_count))
    return _call(decoder, tokens, positions, lambda query, key, value, _: attend(next(order), query, key, value), recur)


def survey(decoder: nn.Module, device: torch.device, recurrent: Sequence[RecurrentLayer] = ()) -> list[AttentionLayer]:
    """Record each layer's shape by running one token, because configurations name these sizes in many ways."""
    layers: list[AttentionLayer] = []
    owners: dict[tuple[int, int, int | None], int] = {}
    seen: list[Tensor] = []  # Kept, so that no later layer gets the same memory by chance.

    def record(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        sinks = options.get("s_aux")
        seen.extend([key, value])
        owner = owners.setdefault((key.data_ptr(), value.data_ptr(), options.get("sliding_window")), len(layers))
        layer = AttentionLayer(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_size=key.shape[2],
            value_size=value.shape[2],
            scale=options.get("scaling") or key.shape[2] ** -0.5,
            window=options.get("sliding_window"),
            soft_cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().float(),
            shares=owner if owner < len(layers) else None,
        )
        layers.append(layer)
        return value.new_zeros(1, layer.heads, layer.value_size)

    def skip(index: int, inputs: Tensor) -> Tensor:
        return inputs.new_zeros(1, recurrent[index].output_width)

    zero = torch.zeros(1, dtype=torch.long, device=device)
    _call(decoder, zero, zero, record, skip if recurrent else None)
    return layers


_Handler = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def _call(decoder: nn.Module, tokens: Tensor, positions: Tensor, handler: _Handler, recur: Recur | None) -> Tensor:
    ours = {"paged_attention": handler} | ({"recur": recur} if recur else {})
    output = decoder(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **ours)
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
