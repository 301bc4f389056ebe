"""The paged cache in the layout that the C kernels read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..attention import Attend, AttentionLayer, values_per_token, widest_window, window_pool_size
from ..formats import FLOAT_FORMATS
from ..packing import PAGE_SIZE, PackedBatch, pages_for, window_table
from ..probe import PROBE_PAGES
from .bindings import BLOCK_PAGES, Attention, Kernels, address
from .host import reserve


class TokenTable:
    """A batch as an array of C `Token`s, with the page tables that they point into."""

    def __init__(self, batch: PackedBatch, tables: Sequence[Sequence[int]]) -> None:
        pages: list[int] = []
        offsets: list[int] = []
        for row, table in zip(batch.rows, tables, strict=True):
            offsets += [len(pages)] * len(row.tokens)
            pages += table[: pages_for(row.start + len(row.tokens))]
            pages += pages[-1:] * (-len(pages) % BLOCK_PAGES)
        self._pages = np.array(pages, np.int64)
        self._tokens = np.empty((len(offsets), 2), np.int64)
        self._tokens[:, 0] = batch.positions
        self._tokens[:, 1] = np.array(offsets) * self._pages.itemsize + self._pages.ctypes.data

    @property
    def address(self) -> int:
        return self._tokens.ctypes.data


class KernelCache:
    def __init__(self, kernels: Kernels, layers: Sequence[AttentionLayer], page_count: int, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self._layers = layers  # They own the sinks.
        self._dtype = dtype
        self._window, self._window_pages = widest_window(layers), window_pool_size(layers)
        counts = [layer.window_pages or page_count for layer in layers]
        sizes = [
            values_per_token([layer]) * max(count * dtype.itemsize, PROBE_PAGES * torch.float32.itemsize) * PAGE_SIZE
            for layer, count in zip(layers, counts, strict=True)
        ]
        self._pools = reserve(sum(sizes), torch.uint8).split(sizes)
        self.attentions = [
            Attention(
                cache=address(pool if layer.shares is None else self._pools[layer.shares]),
                sinks=address(layer.sinks),
                format=FLOAT_FORMATS[dtype],
                heads=layer.heads,
                kv_heads=layer.kv_heads,
                head_size=layer.key_size,
                window=layer.window or 0,
                shares=layer.shares is not None,
                scale=layer.scale,
                soft_cap=layer.soft_cap or 0,
            )
            for layer, pool in zip(layers, self._pools, strict=True)
        ]

    def set_probing(self, probing: bool) -> None:
        """While probing, the cache has `PROBE_PAGES` pages of float32. Either change loses what it holds."""
        for attention in self.attentions:
            attention.format = FLOAT_FORMATS[torch.float32 if probing else self._dtype]

    @staticmethod
    def suits(kernels: Kernels, layer: AttentionLayer) -> bool:
        whole_vectors = layer.key_size % kernels.lanes == 0
        return whole_vectors and layer.key_size == layer.value_size and layer.heads % layer.kv_heads == 0

    def locate(self, batch: PackedBatch) -> tuple[TokenTable, TokenTable | None]:
        """The batch in the main pool, and in the sliding layers' own if they have one."""
        in_full = TokenTable(batch, [row.pages for row in batch.rows])
        if not self._window_pages:
            return in_full, None
        return in_full, TokenTable(batch, [window_table(row, self._window, self._window_pages) for row in batch.rows])

    def begin(self, batch: PackedBatch) -> Attend:
        in_full, in_window = self.locate(batch)

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            projected = torch.cat([query, key, value], dim=1).contiguous()
            table = in_window if in_window and self._layers[index].window else in_full
            output = projected.new_empty(query.shape)
            self._kernels.library.paged_attention(
                self.attentions[index], table.address, len(query), address(projected), address(output)
            )
            return output

        return attend
