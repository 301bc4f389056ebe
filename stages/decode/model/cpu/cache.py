"""The paged cache in the layout that the C kernels read."""

from collections.abc import Sequence
from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor

from ..attention import Attend, AttentionLayer, values_per_token
from ..packing import PAGE_SIZE, PackedBatch, pages_for
from .bindings import BLOCK_PAGES, Attention, address
from .host import reserve


class TokenTable:
    """A batch as an array of C `Token`s, with the page tables that they point into."""

    def __init__(self, batch: PackedBatch) -> None:
        pages: list[int] = []
        offsets: list[int] = []
        for row in batch.rows:
            offsets += [len(pages)] * len(row.tokens)
            pages += row.pages[: pages_for(row.start + len(row.tokens))]
            pages += pages[-1:] * (-len(pages) % BLOCK_PAGES)
        self._pages = np.array(pages, np.int64)
        self._tokens = np.empty((len(offsets), 2), np.int64)
        self._tokens[:, 0] = batch.positions
        self._tokens[:, 1] = np.array(offsets) * self._pages.itemsize + self._pages.ctypes.data

    @property
    def address(self) -> int:
        return self._tokens.ctypes.data


class KernelCache:
    def __init__(self, kernels: CDLL, layers: Sequence[AttentionLayer], page_count: int) -> None:
        self._kernels = kernels
        self._layers = layers  # They own the sinks.
        sizes = [values_per_token([layer]) * PAGE_SIZE * page_count for layer in layers]
        self._pools = reserve(sum(sizes), torch.float32).split(sizes)
        self.attentions = [
            Attention(
                cache=address(pool),
                sinks=address(layer.sinks),
                heads=layer.heads,
                kv_heads=layer.kv_heads,
                head_size=layer.key_size,
                window=layer.window or 0,
                scale=layer.scale,
                soft_cap=layer.soft_cap or 0,
            )
            for layer, pool in zip(layers, self._pools, strict=True)
        ]

    @staticmethod
    def suits(kernels: CDLL, layer: AttentionLayer) -> bool:
        whole_vectors: bool = layer.key_size % kernels.vector_lanes() == 0
        return whole_vectors and layer.key_size == layer.value_size and layer.heads % layer.kv_heads == 0

    def begin(self, batch: PackedBatch) -> Attend:
        table = TokenTable(batch)

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            projected = torch.cat([query, key, value], dim=1).contiguous()
            output = projected.new_empty(query.shape)
            self._kernels.paged_attention(
                self.attentions[index], table.address, len(query), address(projected), address(output)
            )
            return output

        return attend
