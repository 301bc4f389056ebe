"""Where a JSON answer stands after some bytes: in its outline, in its nesting, and within a character."""

import codecs
from typing import NamedTuple, Self

from ...grammar.outline import Outline, State

# The first byte of a character narrows the range of its second.
_LEAST_SECOND_BYTE = {0xE0: 0xA0, 0xF0: 0x90}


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

    def missing_bytes(self) -> bytes:
        """Bytes that would finish the unfinished character."""
        if not self.unfinished:
            return b""
        first = self.unfinished[0]
        least = bytes([first, _LEAST_SECOND_BYTE.get(first, 0xA0 if first == 0xC2 else 0x80), 0x80, 0x80])
        return least[len(self.unfinished) : 2 + (first >= 0xE0) + (first >= 0xF0)]

    def up_to_depth(self, ending: str, depth: int) -> str:
        """The start of `ending` that closes everything at `depth` and below."""
        nesting = self.nesting
        for count, char in enumerate(ending, 1):
            if (nesting := nesting.after(char)).depth < depth:
                return ending[:count]
        return ending
