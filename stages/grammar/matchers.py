"""Opens a matcher for a vetted grammar, from a bounded cache of built ones."""

import threading
from collections.abc import Callable

from cachetools import LRUCache

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Grammar
from .backends import Llguidance, Xgrammar
from .matcher import Matcher

_CACHE_BYTES = 128 * 2**20


class Matchers:
    """Thread-safe. Making one indexes the vocabulary for both backends, so do it at start-up."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._backends: dict[str, Xgrammar | Llguidance] = {
            "xgrammar": Xgrammar(vocabulary),
            "llguidance": Llguidance(vocabulary),
        }
        self._built: LRUCache[Grammar, tuple[Callable[[], Matcher], int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: min(entry[1], _CACHE_BYTES)
        )
        self._lock = threading.Lock()

    def open(self, grammar: Grammar) -> Matcher:
        """A matcher at the start of the grammar. The first call for a grammar builds it, without the GIL."""
        with self._lock:
            entry = self._built.get(grammar)
        if entry is None:
            # Built outside the lock, so that a large grammar holds up no other.
            entry = self._backends[grammar.backend].build(grammar)
            with self._lock:
                self._built[grammar] = entry
        return entry[0]()
