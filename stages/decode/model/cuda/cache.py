"""The paged cache that the Triton kernels read. Page tables stay on the device, and only new pages are sent."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...batch import Row
from ...device.transfer import upload
from ..attention import Attend, AttentionLayer
from ..packing import PAGE_SIZE, PackedBatch, TableTracker, pages_for
from . import attention_kernels as kernels
from .layout import Layout, Shape, TileTokens, lay_out
from .tiling import ARITHMETIC, LEAST_BLOCK, Processors, block_of, choose_tiling, wide_rows

_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 8
_NO_WINDOW = 2**30


class TritonCache:
    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        page_count: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        most_rows: int,
        length: int,
        processors: Processors,
    ) -> None:
        self.device = device
        self._layers = layers
        self._programs = processors.number * _PROGRAMS_PER_PROCESSOR
        self._shared_bytes = processors.shared_bytes
        allocate = partial(torch.empty, page_count * PAGE_SIZE, device=device, dtype=dtype)
        self._keys = [allocate(layer.kv_heads, layer.key_size) for layer in layers]
        self._values = [allocate(layer.kv_heads, layer.value_size) for layer in layers]
        self._tracker = TableTracker(most_rows)
        self._tables = torch.zeros(self._tracker.capacity, pages_for(length), dtype=torch.int32, device=device)
        group = max(layer.heads // layer.kv_heads for layer in layers)
        rows = wide_rows(max(map(_head_block, layers)), dtype.itemsize, self._shared_bytes)
        self._tile_tokens = TileTokens(max(1, LEAST_BLOCK // group), max(1, rows // group))

    def begin(self, batch: PackedBatch) -> Attend:
        return partial(self.attend, self.place(batch))

    def place(self, batch: PackedBatch, into: Layout | None = None) -> Layout:
        """Send a step to the device without waiting for it, padded to fill `into` if that is given."""
        array, shape = lay_out(batch, self._update_tables(batch.rows), self._tile_tokens, into.shape if into else None)
        sent = upload(array, np.int64, self.device)
        if into is None:
            into = Layout(sent, shape)
        else:
            into.array.copy_(sent)
        if batch.sampled is not None:
            into.tokens[: len(batch.tokens)].copy_(batch.sampled)
        return into

    def padding(self, tokens: int) -> Layout:
        """Allocate buffers for any step of this many tokens in narrow rows. Until filled, they touch no page."""
        array, shape = lay_out(PackedBatch([], [], [], []), [], self._tile_tokens, Shape(tokens, tokens))
        return Layout(upload(array, np.int64, self.device), shape)

    def attend(self, layout: Layout, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer = self._layers[index]
        query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
        kernels.store[len(key), layer.kv_heads](
            *(key, value, self._keys[index], self._values[index], layout.slots, *key.stride()[:2], *value.stride()[:2]),
            KV_HEADS=layer.kv_heads,
            KEY_SIZE=layer.key_size,
            VALUE_SIZE=layer.value_size,
            BLOCK=_head_block(layer),
            num_warps=1,
            **ARITHMETIC,
        )
        output = query.new_empty(len(query), layer.heads, layer.value_size)
        if count := layout.shape.narrow_tiles:
            # A small batch would leave most of the GPU idle, so its contexts are cut into stretches.
            splits = min(-(-self._programs // (count * layer.kv_heads)), _MOST_SPLITS)
            self._attend_tiles(index, query, output, layout.narrow_tiles, self._tile_tokens.narrow, splits)
        if layout.shape.wide_tiles:
            self._attend_tiles(index, query, output, layout.wide_tiles, self._tile_tokens.wide, 1)
        return output

    def _attend_tiles(self, index: int, query: Tensor, output: Tensor, tiles: Tensor, tokens: int, splits: int) -> None:
        layer = self._layers[index]
        group = layer.heads // layer.kv_heads
        rows, key_block, value_block = block_of(tokens * group), block_of(layer.key_size), block_of(layer.value_size)
        sizes = {"KV_HEADS": layer.kv_heads, "GROUP": group, "VALUE_SIZE": layer.value_size}
        sizes |= {"VALUE_BLOCK": value_block, "ROWS": rows}
        parts, log_sums = output, None
        if splits > 1:
            log_sums = query.new_empty(len(tiles) * layer.kv_heads * rows * splits, dtype=torch.float32)
            parts = log_sums.new_empty(len(log_sums), value_block)
        tiling = choose_tiling(rows, _head_block(layer), query.element_size(), self._shared_bytes)
        kernels.attend[layer.kv_heads, len(tiles), splits](
            *(query, self._keys[index], self._values[index], layer.sinks, self._tables, tiles, parts, log_sums),
            *(*query.stride()[:2], self._tables.stride(0), layer.window or _NO_WINDOW, float(layer.scale)),
            **sizes,
            KEY_SIZE=layer.key_size,
            KEY_BLOCK=key_block,
            COLUMNS=tiling.columns,
            PAGE_SIZE=PAGE_SIZE,
            SOFT_CAP=float(layer.soft_cap or 0),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **ARITHMETIC,
        )
        if splits > 1:
            grid = layer.kv_heads, len(tiles), tokens * group
            kernels.merge[grid](parts, log_sums, tiles, output, splits, **sizes, MOST_SPLITS=_MOST_SPLITS, **ARITHMETIC)

    def _update_tables(self, rows: Sequence[Row]) -> list[int]:
        table_count, width = self._tables.shape
        places: list[int] = []
        pages: list[int] = []
        with self._tracker.advance(rows) as growths:
            for row, (table_id, known, needed) in zip(rows, growths, strict=True):
                if table_id >= table_count or needed > width:
                    raise ValueError("a step has more rows, or a longer one, than the model was loaded for")
                if needed > known:
                    places += range(table_id * width + known, table_id * width + needed)
                    pages += row.pages[known:needed]
            if places:
                sent = upload([places, pages], np.int64, self.device)
                self._tables.view(-1).index_copy_(0, sent[0], sent[1].int())
        return [growth.table_id for growth in growths]


def _head_block(layer: AttentionLayer) -> int:
    return block_of(max(layer.key_size, layer.value_size))
