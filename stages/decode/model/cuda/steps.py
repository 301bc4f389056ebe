"""A step over the Triton cache: launched kernel by kernel, or padded to a bucket and replayed from a recording."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from ..attention import Attend
from ..packing import PackedBatch
from .layout import LONGEST_NARROW_ROW, Layout

if TYPE_CHECKING:
    from .cache import TritonCache

Decoder = Callable[[Tensor, Tensor, Attend], Tensor]
"""From tokens and positions to the final hidden state of each."""
Record = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]
"""Turns work on fixed buffers into a quicker way to do it again. Any replay may overwrite an earlier result."""

BUCKETS = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 256, 32), *range(256, 513, 64))
"""The sizes count tokens and not rows, so that drafts and forced text are replayed too."""


class EagerStep:
    def __init__(self, decoder: Decoder, cache: TritonCache) -> None:
        self.decoder, self.cache = decoder, cache

    def __call__(self, batch: PackedBatch) -> Tensor:
        layout = self.cache.place(batch)
        return _outputs(self.run(layout), layout, batch)

    def run(self, layout: Layout) -> Tensor:
        return self.decoder(layout.tokens, layout.positions, partial(self.cache.attend, layout))


class GraphStep:
    def __init__(self, eager: EagerStep, record: Record, buckets: Sequence[int] = BUCKETS) -> None:
        self.eager = eager
        self._buckets = buckets
        self._layouts = {size: eager.cache.padding(size) for size in buckets}
        # The largest first, so that the others fit in the memory that it has used.
        self._replays = {size: record(partial(eager.run, self._layouts[size])) for size in reversed(buckets)}

    def __call__(self, batch: PackedBatch) -> Tensor:
        count = len(batch.tokens)
        if count > self._buckets[-1] or any(len(row.tokens) > LONGEST_NARROW_ROW for row in batch.rows):
            return self.eager(batch)
        size = self._buckets[bisect_left(self._buckets, count)]
        layout = self.eager.cache.place(batch, self._layouts[size])
        return _outputs(self._replays[size](), layout, batch)


def _outputs(hidden: Tensor, layout: Layout, batch: PackedBatch) -> Tensor:
    """Return a copy of the hidden states, which no later step overwrites."""
    return hidden.index_select(0, layout.outputs[: len(batch.outputs)])
