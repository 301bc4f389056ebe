"""A step's rows, laid end to end with no padding."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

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
    sampled: Tensor | None = None
    """On the device, in place of `tokens`. Only for a model that runs ahead."""


class Growth(NamedTuple):
    """What a row's page table has gained since it was last seen: `pages[known:needed]`."""

    seat: int
    """A small number that stays the table's own until it is forgotten."""
    known: int
    needed: int


class TableTracker:
    """Knows page tables by identity, since they only grow. So a step costs its new pages, and not its contexts."""

    def __init__(self, most_rows: int) -> None:
        self.seats = 2 * most_rows + 2
        """Only a step with more rows than this gets a higher seat. The spare ones keep rows that sit a step out."""
        self._tables: OrderedDict[int, tuple[Sequence[int], int, int]] = OrderedDict()  # The longest unseen first.

    @contextmanager
    def advance(self, rows: Sequence[Row]) -> Iterator[list[Growth]]:
        """If the block raises, it may not have dealt with the new pages, so every table is forgotten."""
        try:
            yield [self._see(row, max(self.seats, len(rows))) for row in rows]
        except BaseException:
            self._tables.clear()
            raise

    def _see(self, row: Row, seats: int) -> Growth:
        tables, key = self._tables, id(row.pages)
        if entry := tables.pop(key, None):
            _, seat, known = entry
        else:
            seat, known = len(tables) if len(tables) < seats else tables.popitem(last=False)[1][1], 0
        needed = max(known, pages_for(row.start + len(row.tokens)))
        tables[key] = row.pages, seat, needed  # Holding the table keeps its id from being used again.
        return Growth(seat, known, needed)


def pack(rows: Sequence[Row], page_count: int, growths: Sequence[Growth] | None = None) -> PackedBatch:
    """Kernels index memory by these numbers, so a row that points outside the pool is stopped here.

    With `growths`, pages that were checked in an earlier step are not checked again.
    """
    batch = PackedBatch(rows, [], [], [])
    for index, row in enumerate(rows):
        end = row.start + len(row.tokens)
        if row.start < 0 or not row.tokens or not 0 <= row.outputs <= len(row.tokens):
            raise ValueError("a row needs a position, new tokens, and no more outputs than tokens")
        unchecked = row.pages[growths[index].known if growths else 0 :]
        if len(row.pages) < pages_for(end) or (unchecked and (min(unchecked) < 0 or max(unchecked) >= page_count)):
            raise ValueError("a row's page table must cover its positions with pages of the pool")
        batch.tokens.extend(row.tokens)
        batch.positions.extend(range(row.start, end))
        batch.outputs.extend(range(len(batch.tokens) - row.outputs, len(batch.tokens)))
    return batch
