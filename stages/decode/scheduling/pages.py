"""Who holds each page of the key/value cache, and which prefix it spells. Integers only: the model owns the memory."""

from array import array
from collections import OrderedDict
from itertools import count

Prefix = int | str
"""Names the tokens before a page: the cache scope at the start of a sequence, then a number that is never reused."""
_Key = tuple[Prefix, bytes]


class PagePool:
    """A full page can be published under the tokens that it holds. It stays findable until its room is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))
        self._reusable: OrderedDict[int, None] = OrderedDict()  # Published and unheld, least recently used first.
        # The key holds the real tokens, so a hash collision cannot serve another prompt's page.
        self._published: dict[_Key, tuple[int, Prefix]] = {}
        self._key_of: dict[int, _Key] = {}
        self._prefixes = count()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._reusable)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._reusable.popitem(last=False)
            self.unpublish(page)
        self._holders[page] = 1
        return page

    def share(self, prefix: Prefix, tokens: list[int]) -> tuple[int, Prefix] | None:
        """Hold the page that has `tokens` after `prefix`, if there is one. Gives it and the prefix that it ends."""
        found = self._published.get(_key(prefix, tokens))
        if found:
            self._holders[found[0]] += 1
            self._reusable.pop(found[0], None)
        return found

    def publish(self, page: int, prefix: Prefix, tokens: list[int]) -> Prefix:
        """Offer a held page for sharing, unless its twin is on offer already. Gives the prefix that it ends."""
        key = _key(prefix, tokens)
        if key not in self._published:
            self.unpublish(page)
            self._published[key] = page, next(self._prefixes)
            self._key_of[page] = key
        return self._published[key][1]

    def unpublish(self, page: int) -> None:
        if page in self._key_of:
            del self._published[self._key_of.pop(page)]

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and what remains can still be found.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._reusable[page] = None
            else:
                self._blank.append(page)


def _key(prefix: Prefix, tokens: list[int]) -> _Key:
    # Python salts the hash of bytes but not of a tuple of integers, which a prompt could make collide.
    return prefix, array("I", tokens).tobytes()
