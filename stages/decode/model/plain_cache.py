"""Paged attention in plain torch operators: it runs on any device, and is the reference for every kernel."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .attention import Attend, AttentionLayer, widest_window, window_pool_size
from .packing import PAGE_SIZE, PackedBatch, pages_for, window_table

_QUERIES_AT_ONCE = 128  # Bounds the score matrix of a long prefill.


class PlainCache:
    def __init__(
        self, layers: Sequence[AttentionLayer], page_count: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._layers = layers
        self._device = device
        self._window, self._window_pages = widest_window(layers), window_pool_size(layers)
        # Left unwritten, so that the system backs a page only once it is used.
        self._pools: list[tuple[Tensor, Tensor]] = []
        for layer in layers:
            pages = layer.window_pages or page_count
            allocate = partial(torch.empty, pages * PAGE_SIZE, layer.kv_heads, device=device, dtype=dtype)
            self._pools.append(
                (allocate(layer.key_size), allocate(layer.value_size))
                if layer.shares is None
                else self._pools[layer.shares]
            )

    def begin(self, batch: PackedBatch) -> Attend:
        in_full = in_window = self._locate(batch, [row.pages for row in batch.rows])
        if self._window_pages:
            in_window = self._locate(batch, [window_table(row, self._window, self._window_pages) for row in batch.rows])
        lengths = [len(row.tokens) for row in batch.rows]

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layer, (keys, values) = self._layers[index], self._pools[index]
            contexts, new_slots = in_window if layer.window else in_full
            if layer.shares is None:
                keys[new_slots], values[new_slots] = key, value
            outputs = []
            for row, slots, queries in zip(batch.rows, contexts, query.split(lengths), strict=True):
                end = row.start
                for chunk in queries.split(_QUERIES_AT_ONCE):
                    first = max(0, end + 1 - layer.window) if layer.window else 0
                    end += len(chunk)
                    seen = slots[first:end]
                    outputs.append(_attend(layer, chunk, keys.index_select(0, seen), values.index_select(0, seen)))
            return torch.cat(outputs)

        return attend

    def _locate(self, batch: PackedBatch, tables: list[Sequence[int]]) -> tuple[list[Tensor], Tensor]:
        """The slots of each row's whole context, and those of all the new tokens."""
        contexts = [
            self._slots(pages, row.start + len(row.tokens)) for row, pages in zip(batch.rows, tables, strict=True)
        ]
        return contexts, torch.cat([slots[row.start :] for row, slots in zip(batch.rows, contexts, strict=True)])

    def _slots(self, pages: Sequence[int], length: int) -> Tensor:
        table = torch.tensor(pages[: pages_for(length)])
        return (table[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[:length].to(self._device)


def _attend(layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries are those of the last `len(query)` positions of the keys."""
    count, length = len(query), len(keys)
    grouped = query.transpose(0, 1).reshape(layer.kv_heads, -1, layer.key_size)
    scores = ((grouped * layer.scale) @ keys.permute(1, 2, 0)).float().view(layer.heads, count, length)
    if layer.soft_cap:
        scores = torch.tanh(scores / layer.soft_cap) * layer.soft_cap
    if count > 1:
        positions = torch.arange(length, device=query.device)
        age = positions[-count:, None] - positions
        scores.masked_fill_((age < 0) | (age >= (layer.window or length)), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, count, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :length].to(values.dtype)
    mixed = weights.reshape(layer.kv_heads, -1, length) @ values.transpose(0, 1)
    return mixed.view(layer.heads, count, layer.value_size).transpose(0, 1)
