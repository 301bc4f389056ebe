"""A step's rows, laid end to end with no padding."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..batch import Row, first_visible_page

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
    """On the device, in place of `tokens`. Only under overlap scheduling."""


class Growth(NamedTuple):
    """What a row's page table has gained since it was last seen: `pages[known:needed]`."""

    table_id: int
    """A small number that identifies the page table for as long as it is tracked."""
    known: int
    needed: int


class TableTracker:
    """Recognises page tables by identity. They only grow, so a step need only handle the pages that are new."""

    def __init__(self, max_num_seqs: int) -> None:
        self.capacity = 2 * max_num_seqs + 2
        """Table ids stay below this unless a step has more rows. The spare ids keep tables that skip a step."""
        self._tables: OrderedDict[int, tuple[Sequence[int], int, int]] = OrderedDict()  # Least recently seen first.

    @contextmanager
    def advance(self, rows: Sequence[Row]) -> Iterator[list[Growth]]:
        """If the block raises, it may not have stored the new pages, so every table is forgotten."""
        try:
            yield [self._track(row, max(self.capacity, len(rows))) for row in rows]
        except BaseException:
            self._tables.clear()
            raise

    def _track(self, row: Row, capacity: int) -> Growth:
        tables, key = self._tables, id(row.pages)
        if entry := tables.pop(key, None):
            _, table_id, known = entry
        else:
            table_id, known = len(tables) if len(tables) < capacity else tables.popitem(last=False)[1][1], 0
        needed = max(known, pages_for(row.start + len(row.tokens)))
        tables[key] = row.pages, table_id, needed  # The reference keeps Python from reusing the table's `id`.
        return Growth(table_id, known, needed)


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


def window_table(row: Row, window: int, page_count: int) -> Sequence[int]:
    """The row's table in the sliding layers' own pool, checked as `pack` checks the other."""
    pages, needed = row.window_pages or (), pages_for(row.start + len(row.tokens))
    visible = pages[first_visible_page(row.start, window, PAGE_SIZE) : needed]
    if len(pages) < needed or min(visible) < 0 or max(visible) >= page_count:
        raise ValueError("a row's window must be covered by pages of the sliding layers' pool")
    return pages
