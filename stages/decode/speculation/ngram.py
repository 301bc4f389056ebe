"""Guesses the next token by finding an earlier place where the same text stood, in the prompt or the output.

Text is matched as bytes, since a copy often starts with other tokens than its source: `"Ada` against ` Ada`.
Places are kept in hash tables of a fixed size, so a token and a guess cost the same at any context length.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_KEY_BYTES = (8, 4, 2)
_LONGEST_MATCH = 32
_TABLE_SIZES = (1021, 8191, 65521)  # Primes.
_BULK = 48  # From this many new tokens, numpy is quicker than a loop.


class Guess(NamedTuple):
    token: int
    kind: int
    """Guesses of one kind are right about equally often."""


class NgramProposer:
    """Follows a growing list of tokens. It reads them only when asked for a guess."""

    def __init__(self, pieces: Sequence[bytes], tokens: list[int], final_length: int) -> None:
        self._pieces = pieces
        self._tokens = tokens
        self._text = bytearray(_LONGEST_MATCH)  # Zeros, so that every window is full.
        self._starts = array("q", [_LONGEST_MATCH])  # Where each token starts in the text, and the next will.
        self._size = next((size for size in _TABLE_SIZES if size >= 2 * final_length), _TABLE_SIZES[-1])
        self._tables: list[array[int]] = []  # By the bytes before it, the index of the newest token that followed.
        self._distance = 0  # How far back the last guess was found.

    def guess(self, ahead: Sequence[int]) -> Guess | None:
        """What follows the tokens, and then `ahead`."""
        self._catch_up()
        text, known = self._text, len(self._tokens)
        recent = (text[-_LONGEST_MATCH:] + b"".join(self._pieces[token] for token in ahead))[-_LONGEST_MATCH:]
        tail = int.from_bytes(recent)
        # A copy that is under way comes first: it keeps its source against a newer place that matches as well.
        places = [known + len(ahead) - self._distance]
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
        self._distance = known + len(ahead) - best
        return Guess(self._tokens[best], (longest * longest).bit_length())

    def _catch_up(self) -> None:
        if not self._tables:
            self._tables = [array("i", bytes(4 * self._size)) for _ in _KEY_BYTES]
        first = len(self._starts) - 1
        if len(self._tokens) - first >= _BULK:
            self._read_many(first)
            return
        for place in range(first, len(self._tokens)):
            tail = int.from_bytes(self._text[-8:])
            for table, width in zip(self._tables, _KEY_BYTES, strict=True):
                table[tail % 256**width % self._size] = place
            self._text += self._pieces[self._tokens[place]]
            self._starts.append(len(self._text))

    def _read_many(self, first: int) -> None:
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
