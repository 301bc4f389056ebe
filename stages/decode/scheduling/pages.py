"""The KV cache's page allocator and prefix cache. It deals in page numbers; the model owns the memory."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import count

PrefixId = int | str
"""Identifies the tokens before a page: the cache scope before the first page, then a number that is never reused."""
_Key = tuple[PrefixId, bytes]


class PagePool:
    """A full page can be registered under its tokens. Other sequences can then share it, until it is evicted.

    The pools of a hybrid model's other caches give no tokens: their key is the prefix that includes the page.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._ref_counts = [0] * total
        self._empty = list(reversed(range(total)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Registered and unused, least recently used first.
        # The key holds the real tokens, so a hash collision cannot serve another prompt's page.
        self._registered: dict[_Key, tuple[int, PrefixId]] = {}
        self._key_of: dict[int, _Key] = {}
        self._prefix_ids = count()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            self.unregister(page)
        self._ref_counts[page] = 1
        return page

    def find(self, prefix: PrefixId, tokens: Sequence[int] = ()) -> tuple[int, PrefixId] | None:
        """The page that has `tokens` after `prefix`, if any, and the prefix that includes it."""
        return self._registered.get(_key(prefix, tokens))

    def share(self, page: int) -> int:
        self._ref_counts[page] += 1
        self._evictable.pop(page, None)
        return page

    def acquire(self, prefix: PrefixId) -> int:
        """Share the page that is registered under `prefix` alone."""
        return self.share(self._registered[_key(prefix, ())][0])

    def evict(self, prefix: PrefixId) -> None:
        """Empty the page that is registered under `prefix` alone, unless it is in use."""
        if (found := self.find(prefix)) and found[0] in self._evictable:
            self.unregister(found[0])
            del self._evictable[found[0]]
            self._empty.append(found[0])

    def register(self, page: int, prefix: PrefixId, tokens: Sequence[int] = ()) -> PrefixId:
        """Let others share a page, unless an equal one is registered. Returns the prefix that includes the page."""
        key = _key(prefix, tokens)
        if key not in self._registered:
            self.unregister(page)
            self._registered[key] = page, next(self._prefix_ids)
            self._key_of[page] = key
        return self._registered[key][1]

    def unregister(self, page: int) -> None:
        if page in self._key_of:
            del self._registered[self._key_of.pop(page)]

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and what remains can still be found.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._empty.append(page)


def _key(prefix: PrefixId, tokens: Sequence[int]) -> _Key:
    # Python salts the hash of bytes but not of a tuple of integers, so a crafted prompt could make tuples collide.
    return prefix, array("I", tokens).tobytes()
