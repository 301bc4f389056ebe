"""A step as one array of integers, which reaches the device in one copy. Its cost does not depend on the context."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from ..packing import PAGE_SIZE, PackedBatch

LONGEST_NARROW_ROW = 64
"""Rows up to this length, which decode or verify, go in narrow tiles. Longer ones share their reads in wide tiles."""


class TileTokens(NamedTuple):
    narrow: int
    wide: int


@dataclass(frozen=True, slots=True)
class Shape:
    """How many of each thing the array has room for."""

    tokens: int
    narrow_tiles: int
    wide_tiles: int = 0

    @property
    def sections(self) -> list[int]:
        # Of even length: Triton compiles anew for a pointer that is not a multiple of 16 bytes.
        return [self.tokens + self.tokens % 2] * 4 + [4 * self.narrow_tiles, 4 * self.wide_tiles]


class Layout:
    """The array's parts, on the device."""

    def __init__(self, array: Tensor, shape: Shape) -> None:
        self.array, self.shape = array, shape
        *per_token, narrow, wide = array.split(shape.sections)
        self.tokens, self.positions, self.slots, self.outputs = (part[: shape.tokens] for part in per_token)
        self.narrow_tiles, self.wide_tiles = narrow.view(shape.narrow_tiles, 4), wide.view(shape.wide_tiles, 4)


def lay_out(
    batch: PackedBatch, table_ids: Sequence[int], tile_tokens: TileTokens, padded: Shape | None = None
) -> tuple[npt.NDArray[np.int64], Shape]:
    """`table_ids` has the index of each row's page table."""
    slots: list[int] = []
    narrow: list[int] = []
    wide: list[int] = []
    for row, table_id in zip(batch.rows, table_ids, strict=True):
        count, start, pages = len(row.tokens), row.start, row.pages
        if count == 1:
            narrow += (len(slots), 1, start, table_id)
            slots.append(pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE)
            continue
        tiles, size = (narrow, tile_tokens.narrow) if count <= LONGEST_NARROW_ROW else (wide, tile_tokens.wide)
        tiles += _tiles(len(slots), count, start, table_id, size)
        slots += [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(start, start + count)]
    shape = padded or Shape(len(slots), len(narrow) // 4, len(wide) // 4)
    for token in range(len(slots), shape.tokens):
        # Before position 0 there is nothing to see, so padding reads no page and its attention is 0.
        narrow += (token, 1, -1, 0)
        slots.append(-1)
    array, offset = np.zeros(sum(shape.sections), np.int64), 0
    parts = (batch.tokens, batch.positions, slots, batch.outputs, narrow, wide)
    for part, room in zip(parts, shape.sections, strict=True):
        array[offset : offset + room][: len(part)] = part
        offset += room
    return array, shape


def _tiles(first_token: int, count: int, start: int, table_id: int, size: int) -> list[int]:
    return [
        field
        for done in range(0, count, size)
        for field in (first_token + done, min(size, count - done), start + done, table_id)
    ]
