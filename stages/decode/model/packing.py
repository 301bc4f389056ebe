"""A step's rows, laid end to end with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..batch import Row

PAGE_SIZE = 16


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


@dataclass(frozen=True, slots=True)
class PackedBatch:
    rows: Sequence[Row]
    tokens: list[int]
    positions: list[int]
    outputs: list[int]
    """The indexes of the tokens whose hidden states are wanted."""


def pack(rows: Sequence[Row], page_count: int) -> PackedBatch:
    """Kernels index memory by these numbers, so a row that points outside the pool is stopped here."""
    batch = PackedBatch(rows, [], [], [])
    for row in rows:
        end = row.start + len(row.tokens)
        if row.start < 0 or not row.tokens or not 0 <= row.outputs <= len(row.tokens):
            raise ValueError("a row needs a position, new tokens, and no more outputs than tokens")
        if len(row.pages) < pages_for(end) or min(row.pages) < 0 or max(row.pages) >= page_count:
            raise ValueError("a row's page table must cover its positions with pages of the pool")
        batch.tokens.extend(row.tokens)
        batch.positions.extend(range(row.start, end))
        batch.outputs.extend(range(len(batch.tokens) - row.outputs, len(batch.tokens)))
    return batch
