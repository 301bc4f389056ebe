"""Says of a finished JSON answer which values were shortened, and how sure the model was of each scalar."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...schemas.tokens import Closing
from ..grammar.outline import Outline

# Each list must fit in an event, and a pointer can be as long as all the keys above it.
_MAX_POINTER_CHARS = 48 * 1024
_CHARS_BESIDE_A_POINTER = 4
# About a tenth of a second, for which the stage serves no other request.
_MAX_VISITS = 100_000
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[\[\]{}]|[^\s\[\]{},:"]+')


@dataclass(eq=False)
class Value:
    parent: "Value | None"
    name: str
    start: int
    end: int = 0
    keys: list[range] = field(default_factory=list)
    members: int = 0
    last_member_end: int = 0

    def pointer(self) -> str:
        names, value = [], self
        while value.parent:
            names.append("/" + value.name.replace("~", "~0").replace("/", "~1"))
            value = value.parent
        return "".join(reversed(names))


def values_in(text: str) -> list[Value]:
    """The values of a valid JSON text, in the order of their starts."""
    values: list[Value] = []
    parent, key = None, None
    for token in _TOKEN.finditer(text):
        if token[0] in "]}" and parent:
            value, parent = parent, parent.parent
        elif parent and text[parent.start] == "{" and key is None:
            key = json.loads(token[0])
            parent.keys.append(range(*token.span()))
            continue
        else:
            name = key if key is not None else str(parent.members) if parent else ""
            values.append(value := Value(parent, name, token.start()))
            key = None
            if token[0] in "[{":
                parent = value
                continue
        value.end = token.end()
        if parent:
            parent.members, parent.last_member_end = parent.members + 1, value.end
    return values


class Answer:
    def __init__(
        self, text: str, token_ends: Sequence[int], closings: Sequence[Closing], outline: Outline | None
    ) -> None:
        """`text` is valid JSON. `token_ends` has its length after each token of the output."""
        self._text, self._ends, self._values = text, token_ends, values_in(text)
        self._forced = bytearray(len(text) + 1)
        for each in closings:
            start = self._offset(each.start)
            end = len(text) + 1 if each.is_last else self._offset(each.start + each.tokens)
            self._forced[start:end] = b"\1" * (end - start)
        self._shortened = list(self._find_shortened(outline)) if closings and outline else []

    def shortened(self) -> tuple[str, ...]:
        """If they are too many to list, the whole answer stands for them."""
        pointers = _within_limit(self._shortened)
        return tuple(pointers) if len(pointers) == len(self._shortened) else ("",)

    def confidence(self, chances: Sequence[float]) -> dict[str, float]:
        """The product of the chances of each scalar's tokens. If they are too many to list, the surest are left out."""
        figures, shortened = {}, set(self._shortened)
        for value in self._values:
            if self._text[value.start] not in "[{":
                tokens = slice(bisect_right(self._ends, value.start), bisect_left(self._ends, self._reach(value)) + 1)
                figures[value] = 0.0 if value in shortened else round(math.prod(chances[tokens]), 4)
        least_sure = sorted(figures, key=figures.__getitem__)
        pointers = dict(zip(least_sure, _within_limit(least_sure), strict=False))
        return {pointers[value]: figure for value, figure in figures.items() if value in pointers}

    def _offset(self, tokens: int) -> int:
        return self._ends[min(tokens, len(self._ends)) - 1] if tokens and self._ends else 0

    def _reach(self, value: Value) -> int:
        """A number is decided only by the character after it."""
        return value.end + (self._text[value.start] in "-0123456789")

    def _find_shortened(self, outline: Outline) -> Iterator[Value]:
        forced, states, state = self._forced, {}, outline.start
        most_visits = outline.visits + _MAX_VISITS
        for at, char in enumerate(self._text):
            if outline.visits > most_visits or not state:
                break  # Without its state, an object or a list whose end was forced counts as cut short.
            if forced[at]:
                states[at] = state
            state = outline.after(state, char)
        for value in self._values:
            if self._text[value.start] not in "[{":
                if any(forced[value.start : self._reach(value)]):
                    yield value
                continue
            end = value.last_member_end
            could_go_on = forced[value.end - 1] and (end not in states or outline.after(states[end], ","))
            chose_a_key = any(at in states and outline.has_choice(states[at]) for key in value.keys for at in key[1:])
            if forced[value.start] or could_go_on or chose_a_key:
                yield value


def _within_limit(values: list[Value]) -> list[str]:
    pointers, left = [], _MAX_POINTER_CHARS
    for value in values:
        if (left := left - len(pointer := value.pointer()) - _CHARS_BESIDE_A_POINTER) < 0:
            break
        pointers.append(pointer)
    return pointers


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True
