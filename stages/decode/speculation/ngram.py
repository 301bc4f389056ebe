"""Proposes a draft token: the one that followed the same text earlier in the prompt or the output.

Text is matched as bytes, since a copy often starts with other tokens than its source: `"Ada` against ` Ada`.
Positions are kept in hash tables of a fixed size, so the cost of a token does not grow with the context.
"""

from array import array
from collections.abc import Sequence

import numpy as np

from .policy import DraftKind

_KEY_BYTES = (8, 4, 2)
_LONGEST_MATCH = 32
_TABLE_SIZES = (1021, 8191, 65521)  # Primes.
_BULK = 48  # From this many new tokens, numpy is quicker than a loop.
_KIND_OF_LENGTH = [DraftKind(ngram_grade=(length**2).bit_length()) for length in range(_LONGEST_MATCH + 1)]


class NgramProposer:
    """`tokens` is the request's own list, which grows. New tokens are indexed only when a draft token is asked for."""

    def __init__(self, pieces: Sequence[bytes], tokens: list[int], final_length: int) -> None:
        self._pieces = pieces
        self._tokens = tokens
        self._text = bytearray(_LONGEST_MATCH)  # Zeros, so that every window is full.
        self._starts = array("q", [_LONGEST_MATCH])  # Where each token starts in the text, and the next will.
        self._size = next((size for size in _TABLE_SIZES if size >= 2 * final_length), _TABLE_SIZES[-1])
        self._tables: list[array[int]] = []  # From the hash of some bytes to the position of the last token after them.
        self._distance = 0  # How many tokens back the last draft token was found.

    def propose(self, lookahead: Sequence[int]) -> tuple[int, DraftKind] | None:
        """Return the draft token that comes after the request's tokens and `lookahead`."""
        self._index_new_tokens()
        text, known = self._text, len(self._tokens)
        recent = text[-_LONGEST_MATCH:] + b"".join(self._pieces[token] for token in lookahead)
        tail = int.from_bytes(recent[-_LONGEST_MATCH:])
        # The source of the last draft token is tried first, so that a copy keeps its source when a newer one ties.
        places = [known + len(lookahead) - self._distance]
        places += [table[tail % 256**width % self._size] for table, width in zip(self._tables, _KEY_BYTES, strict=True)]
        best, longest = 0, _KEY_BYTES[-1] - 1
        for place in places:
            if 0 < place < known:
                start = self._starts[place]
                differing = int.from_bytes(text[start - _LONGEST_MATCH : start]) ^ tail
                length = ((differing & -differing).bit_length() - 1) // 8 if differing else _LONGEST_MATCH
                if length > longest:
                    best, longest = place, length
        if not best:
            return None
        self._distance = known + len(lookahead) - best
        return self._tokens[best], _KIND_OF_LENGTH[longest]

    def _index_new_tokens(self) -> None:
        if not self._tables:
            self._tables = [array("i", bytes(4 * self._size)) for _ in _KEY_BYTES]
        first = len(self._starts) - 1
        if len(self._tokens) - first >= _BULK:
            self._index_in_bulk(first)
            return
        for place in range(first, len(self._tokens)):
            tail = int.from_bytes(self._text[-8:])
            for table, width in zip(self._tables, _KEY_BYTES, strict=True):
                table[tail % 256**width % self._size] = place
            self._text += self._pieces[self._tokens[place]]
            self._starts.append(len(self._text))

    def _index_in_bulk(self, first: int) -> None:
        pieces = [self._pieces[token] for token in self._tokens[first:]]
        starts = np.cumsum([len(self._text), *map(len, pieces)], dtype=np.int64)
        self._text += b"".join(pieces)
        self._starts.frombytes(starts[1:].tobytes())
        origin = int(starts[0]) - 8
        text = bytes(self._text[origin:])
        tails = np.ndarray(len(text) - 7, ">u8", text, strides=(1,))[starts[:-1] - starts[0]]
        for table, width in zip(self._tables, _KEY_BYTES, strict=True):
            keys = (tails & np.uint64(256**width - 1)) % np.uint64(self._size)
            np.frombuffer(table, np.int32)[keys] = np.arange(first, len(self._tokens))
