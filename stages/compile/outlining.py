"""Writes a JSON grammar as the table of nodes that `stages/grammar/outline.py` follows."""

import json
from functools import cache
from itertools import accumulate
from typing import Any

from ..grammar.language.automata import automaton
from ..grammar.language.lengths import shortest_lengths
from ..grammar.language.terms import (
    ANYTHING,
    Both,
    Chars,
    Lexeme,
    Not,
    Repeat,
    Rule,
    Seq,
    Term,
    Text,
    children,
    reachable,
    rebuilt,
    text,
)
from ..grammar.outline import CHARS, CHOICE, REPEAT, SEQUENCE, TEXT
from ..grammar.refusal import too_complex

_MAX_CHARS = 2 * 2**20
_MAX_SHORTEST_CHARS = 16 * 1024
# A value that must be made up is made of the first of these that is allowed.
_FILLERS = "1aA0-_."


def write_outline(root: Term) -> str:
    """It changes the rules of `root`. Raises `Refusal`."""
    for term in reachable(root):
        if isinstance(term, Rule):
            term.body = _followable(term.body)
    root = _followable(root)
    lengths = dict(shortest_lengths(root, counted_as={text("null"): 1}))
    if lengths[root] > _MAX_SHORTEST_CHARS:
        raise too_complex(f"its shortest answer is over {_MAX_SHORTEST_CHARS} characters")
    terms = [term for term in reachable(root) if term in lengths]
    numbers, settled = ({term: at for at, term in enumerate(each)} for each in (terms, lengths))

    def node(term: Term) -> list[Any]:
        parts = [each for each in children(term) if each in lengths]
        match term:
            case Text():
                return [TEXT, lengths[term], term.text]
            case Chars():
                return [CHARS, 1, term.ranges, _filler(term)]
            case Seq():
                rests = list(accumulate(lengths[each] for each in reversed(parts)))[::-1]
                return [SEQUENCE, lengths[term], [numbers[each] for each in parts], rests]
            case Repeat():
                return [REPEAT, lengths[term], numbers[parts[0]], term.low, term.high] if parts else [TEXT, 0, ""]
        # The option that was settled first is a shortest one, and does not lead back to this choice.
        return [CHOICE, lengths[term], [numbers[each] for each in sorted(parts, key=settled.__getitem__)]]

    source = json.dumps(list(map(node, terms)), separators=(",", ":"))
    if len(source) > _MAX_CHARS:
        raise too_complex("it is too large for an answer to be closed early")
    return source


@cache
def _followable(term: Term) -> Term:
    """The term without intersections and negations. If that takes too many states, it admits more than it should."""
    if isinstance(term, Lexeme) and any(isinstance(each, Both | Not) for each in reachable(term)):
        return automaton(term.body) or _relaxed(term.body)
    return term if isinstance(term, Rule) else rebuilt(term, list(map(_followable, children(term))))


def _relaxed(term: Term) -> Term:
    if isinstance(term, Both):
        return _relaxed(next((part for part in term.parts if not isinstance(part, Not)), ANYTHING))
    return ANYTHING if isinstance(term, Not) else rebuilt(term, list(map(_relaxed, children(term))))


def _filler(term: Chars) -> str:
    allowed = (char for char in _FILLERS if any(low <= ord(char) <= high for low, high in term.ranges))
    visible = (chr(max(low, ord("!"))) for low, high in term.ranges if high >= ord("!"))
    return next(allowed, None) or next(visible, chr(term.ranges[-1][1]))
