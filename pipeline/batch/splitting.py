"""Splits a file into entries as it is read: JSON lines, a JSON array, or indented objects in a row."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

MAX_ENTRY_CHARS = 16 * 2**20

# Editors and `cat` leave byte order marks, DOS's end-of-file mark and no-break spaces around entries.
_PADDING = " \t\n\x0b\x0c\x00\x1a\xa0\u200b\ufeff"
_SPANS_LINES = re.compile(r'\[\s*\{|\[\s*\]\s*$|\{[ \t]*\n\s*"')
# The two characters before an object that starts a line, if the entry above was never closed.
_NO_PLACE_FOR_A_VALUE = re.compile(r"[^\s\[,:]\n")
_STRUCTURE = re.compile(r'\\.?|["\[\]{},\n]')


class Piece(NamedTuple):
    line: int
    text: str | None
    """None if the entry is over `MAX_ENTRY_CHARS`."""


def pieces_of(chunks: Iterable[str]) -> Iterator[Piece]:
    rest, head = iter(chunks), ""
    for chunk in rest:
        head += chunk
        if len(head.lstrip(_PADDING)) >= 1024 or len(head) > MAX_ENTRY_CHARS:
            break
    start = head.lstrip(_PADDING)
    if _SPANS_LINES.match(start):
        return _values(chain([start], rest), line=1 + head.count("\n", 0, len(head) - len(start)))
    return _lines(chain([head], rest))


class _Buffer:
    def __init__(self, line: int) -> None:
        self._line, self._chars = line, 0
        self._parts: list[str] = []

    def add(self, text: str) -> None:
        self._chars += len(text)
        if self._chars <= MAX_ENTRY_CHARS:
            self._parts.append(text)

    def take(self, next_line: int) -> Iterator[Piece]:
        """Yield the text added so far, unless it is blank, and start the next entry."""
        if self._chars > MAX_ENTRY_CHARS:
            yield Piece(self._line, None)
        elif text := "".join(self._parts).strip(_PADDING).removesuffix(","):
            yield Piece(self._line, text)
        self._line, self._chars, self._parts = next_line, 0, []


def _lines(chunks: Iterable[str]) -> Iterator[Piece]:
    buffer, line = _Buffer(1), 1
    for chunk in chunks:
        *ended, unfinished = chunk.split("\n")
        for text in ended:
            buffer.add(text)
            line += 1
            yield from buffer.take(line)
        buffer.add(unfinished)
    yield from buffer.take(line)


def _values(chunks: Iterable[str], line: int) -> Iterator[Piece]:
    """Split by counting brackets, without parsing, so that a malformed entry does not affect its neighbours."""
    buffer, depth, in_string, escaped = _Buffer(line), 0, False, False
    text = ""
    for chunk in filter(None, chunks):
        copied, text = 0, text[-2:].rjust(2) + chunk
        marks, escaped = _STRUCTURE.finditer(chunk, int(escaped and chunk[0] != "\n")), False
        for found in marks:
            mark = found[0]
            if mark == "\n":
                line, in_string = line + 1, False  # JSON strings hold no newline, so a quote is missing.
            if mark[0] == "\\":
                escaped = mark == "\\" and found.end() == len(chunk)
            elif mark == '"':
                in_string = not in_string
            elif in_string:
                continue
            elif mark == "{" and depth and _NO_PLACE_FOR_A_VALUE.match(text, found.start()):
                buffer.add(chunk[copied : found.start()])
                copied, depth = found.start(), 1
                yield from buffer.take(line)
            elif mark == "{" or (mark == "[" and depth):
                depth += 1
            elif depth > 1 or (depth and mark not in "}]"):
                depth -= mark in "}]"
            else:  # An entry's closing bracket, or what stands between entries.
                buffer.add(chunk[copied : found.end() if depth else found.start()])
                copied, depth = found.end(), 0
                yield from buffer.take(line)
        buffer.add(chunk[copied:])
    yield from buffer.take(line)
