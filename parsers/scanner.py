"""Finds the first of several markers in a stream of text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable

BLANKS = " \t\r\n"


class Scanner:
    """Stateless: the caller prepends the held-back tail to the next piece, so a call costs O(marker + piece)."""

    def __init__(self, markers: Iterable[str]) -> None:
        self.markers = sorted(set(markers))
        self.initials = frozenset(marker[0] for marker in self.markers)
        self._longest = max(map(len, self.markers), default=0)

    def split(self, text: str) -> tuple[str, str | None, str]:
        """(before, marker, after) for the marker that ends first, or (before, None, the tail to hold)."""
        if self.initials.isdisjoint(text):
            return text, None, ""
        found = [(start + len(marker), start) for marker in self.markers if (start := text.find(marker)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start] in self.initials and self.may_become(text[start:]):
                return text[:start], None, text[start:]
        return text, None, ""

    def may_become(self, text: str) -> bool:
        """Whether some marker starts with `text`."""
        index = bisect_left(self.markers, text)
        return index < len(self.markers) and self.markers[index].startswith(text)

    def leading(self, text: str) -> str | None:
        """The shortest marker that `text` starts with."""
        return next((marker for marker in self.markers if text.startswith(marker)), None)
