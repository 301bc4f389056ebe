"""Where a JSON answer stands after some bytes: in its outline, in its nesting, and within a character."""

import codecs
from functools import reduce
from typing import NamedTuple, Self

from ...grammar.outline import Outline, State

# By the number of a character's bytes.
_LEAST_CODE = {2: 0x80, 3: 0x800, 4: 0x10000}


class Nesting(NamedTuple):
    depth: int = 0
    """How many objects, arrays and strings are open."""
    in_string: bool = False
    escaped: bool = False

    def after(self, char: str) -> "Nesting":
        if self.escaped:
            return Nesting(self.depth, True)
        if char == '"':
            return Nesting(self.depth + (-1 if self.in_string else 1), not self.in_string)
        if self.in_string:
            return Nesting(self.depth, True, True) if char == "\\" else self
        return Nesting(self.depth + (char in "[{") - (char in "]}"))


class Position(NamedTuple):
    state: State
    nesting: Nesting = Nesting()
    unfinished: bytes = b""
    """The first bytes of a character."""
    lowest_depth: int = 0
    """The least depth on the way here from the position before."""

    def after(self, outline: Outline, data: bytes) -> Self:
        text, used = codecs.utf_8_decode(data := self.unfinished + data, "replace", False)
        nesting, lowest = self.nesting, self.nesting.depth
        for char in text:
            nesting = nesting.after(char)
            lowest = min(lowest, nesting.depth)
        return type(self)(outline.after(self.state, text), nesting, data[used:], lowest)

    def missing_bytes(self, outline: Outline) -> bytes:
        """Bytes that finish the unfinished character as one that the grammar allows."""
        if not self.unfinished:
            return b""
        first, *others = self.unfinished
        size = 2 + (first >= 0xE0) + (first >= 0xF0)
        known = reduce(lambda code, byte: code << 6 | byte & 0x3F, others, first & 0x7F >> size)
        unknown_bits = 6 * (size - len(self.unfinished))
        low, high = max(known << unknown_bits, _LEAST_CODE[size]), (known + 1 << unknown_bits) - 1
        return (outline.character_within(self.state, low, high) or "").encode()[len(self.unfinished) :]

    def up_to_depth(self, ending: str, depth: int) -> str:
        """The start of `ending` that closes everything at `depth` and below."""
        nesting = self.nesting
        for count, char in enumerate(ending, 1):
            if (nesting := nesting.after(char)).depth < depth:
                return ending[:count]
        return ending
