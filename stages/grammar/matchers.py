"""Opens matchers for compiled grammars, and keeps the built grammars in a cache of bounded size."""

import threading
from collections.abc import Callable
from operator import itemgetter

from cachetools import LRUCache

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Grammar
from .backends import Llguidance, Xgrammar
from .matcher import Matcher

_CACHE_BYTES = 128 * 2**20
# Both libraries build their tables lazily, so the size of a built grammar is estimated from its source.
_BASE_BYTES = 2**20
_BYTES_PER_CHAR = 100


class Matchers:
    """Thread-safe. The constructor indexes the vocabulary for both backends, which is slow, so call it at start-up."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._builders = {"xgrammar": Xgrammar(vocabulary).build, "llguidance": Llguidance(vocabulary).build}
        self._built: LRUCache[Grammar, tuple[Callable[[], Matcher], int]] = LRUCache(_CACHE_BYTES, itemgetter(1))
        self._lock = threading.Lock()

    def open(self, grammar: Grammar) -> Matcher:
        """A matcher at the start of the grammar. The first call for a grammar builds it, without the GIL."""
        with self._lock:
            entry = self._built.get(grammar)
        if entry is None:
            # Built outside the lock, so that a large grammar does not delay other requests.
            size = min(_BASE_BYTES + _BYTES_PER_CHAR * len(grammar.source), _CACHE_BYTES)
            entry = self._builders[grammar.backend](grammar), size
            with self._lock:
                self._built[grammar] = entry
        return entry[0]()
