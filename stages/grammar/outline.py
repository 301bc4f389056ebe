"""Follows a JSON text through its grammar character by character, and knows the shortest way to finish it.

Neither grammar backend can say that, so compile writes the grammar's terms as a table of nodes, with the length of each
one's shortest text. A step costs the same however long the text is.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from ...parsers.vocabulary import Vocabulary

# A node is [kind, length, ...]: a text; ranges of characters and one of them; a sequence; a choice with its shortest
# option first; or a repeat's body and its least and greatest count.
TEXT, CHARS, SEQUENCE, CHOICE, REPEAT = range(5)
MAX_BYTES_OF_A_LENGTH = 4
"""A length counts characters, but `null` as one."""

Rest: TypeAlias = tuple[int, int, "Rest", int] | None
"""What is left to write: a node, how far it has got, what follows it, and the shortest length of all that."""
State: TypeAlias = tuple[Rest, ...]
"""Every way to read the text so far. It is empty if there is none, or if there are too many to follow."""

_MAX_VISITS = 20_000
_MAX_READINGS = 4096


class Outline:
    def __init__(self, source: str) -> None:
        self._nodes: list[list[Any]] = json.loads(source)
        self.start: State = (self._push(0, 0, None),)
        self.visits = 0
        """A count of the work done, by which a caller can bound its own share."""

    def after(self, state: State, text: str) -> State:
        for char in text:
            code, found = ord(char), dict[Any, Rest]()
            for node, at, following, _ in self._next_characters(state):
                kind, _, content, *_ = self._nodes[node]
                if kind == TEXT and content[at] == char:
                    rest = self._push(node, at + 1, following) if at + 1 < len(content) else following
                elif kind == CHARS and any(low <= code <= high for low, high in content):
                    rest = following
                else:
                    continue
                found.setdefault(rest and (rest[0], rest[1], id(rest[2])), rest)
            state = tuple(found.values()) if len(found) <= _MAX_READINGS else ()
        return state

    def has_choice(self, state: State) -> bool:
        """Whether more than one character can come next."""
        options = set()
        for node, at, _, _ in self._next_characters(state):
            kind, _, content, *_ = self._nodes[node]
            options |= {ord(content[at])} if kind == TEXT else {end for span in content for end in span}
        return len(options) > 1

    def character_within(self, state: State, low: int, high: int) -> str | None:
        """Of the code points in that range that can come next, one after which the ending is shortest."""
        for node, at, _, _ in sorted(self._next_characters(state), key=lambda rest: rest[3]):
            kind, _, content, *_ = self._nodes[node]
            for first, last in [[ord(content[at])] * 2] if kind == TEXT else content:
                if first <= high and last >= low:
                    return chr(max(first, low))
        return None

    def shortest_length(self, state: State) -> int:
        return min(rest[3] if rest else 0 for rest in state)

    def shortest_ending(self, state: State) -> str:
        rest, pieces = min(state, key=lambda rest: rest[3] if rest else 0), []
        while rest:
            node, at, rest, _ = rest
            self.visits += 1
            kind, _, content, *others = self._nodes[node]
            if kind in (TEXT, CHARS):
                pieces.append(content[at:] if kind == TEXT else others[0])
            elif kind == CHOICE:
                rest = self._push(content[0], 0, rest)
            elif kind == SEQUENCE or at < others[0]:
                rest = self._enter(node, at, rest)
        return "".join(pieces)

    def _next_characters(self, state: State) -> Iterator[tuple[int, int, Rest, int]]:
        """The readings, expanded until each begins with a text or a character."""
        waiting, seen = list(reversed(state)), dict[tuple[int, int, int], Rest]()
        found = []
        while waiting:
            if (rest := waiting.pop()) is None or seen.setdefault((rest[0], rest[1], id(rest[2])), rest) is not rest:
                continue
            node, at, following, _ = rest
            kind, _, content, *others = self._nodes[node]
            if kind == CHARS or (kind == TEXT and content):
                found.append(rest)
            elif kind == TEXT:
                waiting.append(following)
            elif kind == CHOICE:
                waiting += [self._push(option, 0, following) for option in reversed(content)]
            else:
                if kind == REPEAT and at >= others[0]:
                    waiting.append(following)
                if kind == SEQUENCE or others[1] is None or at < others[1]:
                    waiting.append(self._enter(node, at, following))
            if len(seen) > _MAX_VISITS:
                found = []
                break
        self.visits += len(seen)
        return iter(found)

    def _enter(self, node: int, at: int, following: Rest) -> Rest:
        """Begin the next part of a sequence, or the next round of a repeat."""
        kind, _, content, *others = self._nodes[node]
        if kind == SEQUENCE:
            return self._push(
                content[at], 0, self._push(node, at + 1, following) if at + 1 < len(content) else following
            )
        count = at + 1 if others[1] is not None else min(at + 1, others[0])
        return self._push(content, 0, self._push(node, count, following))

    def _push(self, node: int, at: int, following: Rest) -> Rest:
        kind, length, content, *others = self._nodes[node]
        if at and kind == TEXT:
            length = len(content) - at
        elif at and kind == SEQUENCE:
            length = others[0][at]
        elif at:
            length = max(others[0] - at, 0) * self._nodes[content][1]
        return node, at, following, length + (following[3] if following else 0)


def tokens_of(text: str, vocabulary: Vocabulary) -> tuple[int, ...]:
    """A key or a constant may spell a control token, and must stay text."""
    tokens = vocabulary.encode(text)
    if vocabulary.control.isdisjoint(tokens) and vocabulary.end_tokens.isdisjoint(tokens):
        return tuple(tokens)
    return tuple(token for char in text for token in vocabulary.encode(char))


@lru_cache(maxsize=8)
def outline_of(source: str) -> Outline:
    return Outline(source)
