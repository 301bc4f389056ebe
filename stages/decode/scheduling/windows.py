"""The pages of sliding-window layers. They have a pool of their own, to which a page returns once no query sees it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ..batch import WINDOW_BLOCK_PAGES, Row, first_visible_page
from .cache_manager import CacheManager
from .pages import PagePool, PrefixId
from .sequence import Sequence


def window_span(window: int, page_size: int) -> int:
    """The most pages that a sequence holds while it decodes."""
    return -(-window // page_size) + WINDOW_BLOCK_PAGES + 1


@dataclass(slots=True)
class _Table:
    pages: list[int] = field(default_factory=list)  # As long as the sequence's other page table.
    first: int = 0  # The entries before this one are stale.


class WindowPages(CacheManager):
    """A returned page stays in the prefix cache until its memory is needed, as a full layer's page does."""

    def __init__(self, *, window: int, page_size: int, page_count: int, step_tokens: int) -> None:
        self.pool = PagePool(page_count)
        self._window, self._page_size = window, page_size
        self._span, self._chunk_pages = window_span(window, page_size), -(-step_tokens // page_size)
        self._tables: defaultdict[Sequence, _Table] = defaultdict(_Table)
        self._unfilled: list[int] = []

    def can_resume(self, sequence: Sequence, prefixes: list[PrefixId], page_count: int) -> bool:
        first = max(len(sequence.pages), self._first_page(page_count * self._page_size))
        return all(self.pool.find(prefixes[index + 1]) for index in reversed(range(first, page_count)))

    def resume(self, sequence: Sequence) -> None:
        table = self._drop_unseen(sequence)
        table.pages += [0] * (table.first - len(table.pages))
        for prefix in sequence.prefixes[len(table.pages) + 1 :]:
            table.pages.append(self.pool.acquire(prefix))

    def admits(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        return not running or sum(map(self._reserved, (*running, sequence))) + self._chunk_pages <= self.pool.free

    def room(self, sequence: Sequence) -> int:
        return (len(self._tables[sequence].pages) + self.pool.free) * self._page_size

    def allocate(self, sequence: Sequence) -> None:
        pages = self._tables[sequence].pages
        pages += [self.pool.allocate() for _ in range(len(sequence.pages) - len(pages))]

    def register(self, sequence: Sequence) -> None:
        table, index = self._tables[sequence], sequence.registered_pages - 1
        if index >= table.first:
            self.pool.register(table.pages[index], sequence.prefixes[-1])
            if (index + 1) * self._page_size > sequence.computed:
                self._unfilled.append(table.pages[index])

    def describe(self, sequence: Sequence, row: Row) -> None:
        row.window_pages = self._tables[sequence].pages

    def complete(self, sequence: Sequence, row: Row) -> None:
        self._drop_unseen(sequence)

    def release(self, sequence: Sequence) -> None:
        if table := self._tables.pop(sequence, None):
            self.pool.release(table.pages[table.first :])

    def end_step(self, *, failed: bool) -> None:
        for page in self._unfilled if failed else ():
            self.pool.unregister(page)
        self._unfilled = []

    def _first_page(self, position: int) -> int:
        return first_visible_page(position, self._window, self._page_size)

    def _drop_unseen(self, sequence: Sequence) -> _Table:
        table, first = self._tables[sequence], self._first_page(sequence.computed)
        if first > table.first:
            self.pool.release(table.pages[table.first : first])
            table.first = first
        return table

    def _reserved(self, sequence: Sequence) -> int:
        """The pages that the sequence must still get to reach the end of its prompt, and one more."""
        table = self._tables[sequence]
        missing = len(sequence.tokens) // self._page_size + 2 - len(table.pages)
        return max(0, min(missing, self._span - (len(table.pages) - table.first)))
