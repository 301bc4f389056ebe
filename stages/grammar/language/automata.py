"""Questions about terms that have no rules, answered with Brzozowski derivatives."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from .terms import (
    ANY_CHAR,
    EMPTY,
    NOTHING,
    Alt,
    Both,
    Chars,
    Multiple,
    Not,
    Repeat,
    Rule,
    Seq,
    Term,
    Text,
    alt,
    both,
    chars,
    children,
    make,
    negation,
    repeat,
    seq,
    text,
    without_dead_ends,
)

_MAX_STATES = 1200
_MAX_SEARCHED = 600


@cache
def matches_empty(term: Term) -> bool:
    match term:
        case Seq() | Both():
            return all(map(matches_empty, term.parts))
        case Alt():
            return any(map(matches_empty, term.parts))
        case Repeat():
            return term.low == 0 or matches_empty(term.body)
        case Not():
            return not matches_empty(term.body)
        case Multiple():
            return term.remainder * pow(10, term.scale, term.divisor) % term.divisor == 0
    return term is EMPTY


def matches(term: Term, value: str) -> bool:
    for char in value:
        term = _after(term, ord(char))
    return matches_empty(term)


def is_void(term: Term) -> bool:
    """Whether no text matches. False where a bounded search cannot tell."""
    stack, seen = [term], {term}
    while stack and len(seen) < _MAX_SEARCHED:
        state = stack.pop()
        if matches_empty(state):
            return False
        for _, _, target in _edges(state):
            if target not in seen:
                seen.add(target)
                stack.append(target)
    return not stack


@cache
def automaton(term: Term) -> Term | None:
    """The term as a deterministic automaton, with one rule for each state. None if that takes too many states."""
    rules, states = {term: Rule(NOTHING)}, [term]
    for state in states:
        targets: dict[Term, list[tuple[int, int]]] = {}
        for low, high, target in _edges(state):
            targets.setdefault(target, []).append((low, high))
            if target not in rules:
                rules[target] = Rule(NOTHING)
                states.append(target)
        if len(states) > _MAX_STATES:
            return None
        steps = [seq(chars(ranges), rules[target]) for target, ranges in targets.items()]
        rules[state].body = alt(EMPTY if matches_empty(state) else NOTHING, *steps)
    return without_dead_ends(rules[term])


def _edges(term: Term) -> Iterator[tuple[int, int, Term]]:
    for low, end in pairwise(sorted(_cuts(term) | _cuts(ANY_CHAR))):
        if _after(ANY_CHAR, low) is EMPTY and (target := _after(term, low)) is not NOTHING:
            yield low, end - 1, target


@cache
def _cuts(term: Term) -> frozenset[int]:
    """The code points at which the derivative can change."""
    match term:
        case Text():
            return frozenset(ord(char) + step for char in term.text[:1] for step in (0, 1))
        case Chars():
            return frozenset(code for low, high in term.ranges for code in (low, high + 1))
        case Multiple():
            return frozenset(range(ord("."), ord("9") + 2))
        case Seq():
            return frozenset().union(*map(_cuts, _openers(term)))
    return frozenset().union(*map(_cuts, children(term)))


def _openers(term: Seq) -> Iterator[Term]:
    for part in term.parts:
        yield part
        if not matches_empty(part):
            return


@cache
def _after(term: Term, code: int) -> Term:
    match term:
        case Text():
            return text(term.text[1:]) if term.text[:1] == chr(code) else NOTHING
        case Chars():
            return EMPTY if any(low <= code <= high for low, high in term.ranges) else NOTHING
        case Seq():
            steps = enumerate(_openers(term), start=1)
            return _union([seq(_after(part, code), *term.parts[rest:]) for rest, part in steps])
        case Alt():
            return _union([_after(part, code) for part in term.parts])
        case Both():
            return both(*(_after(part, code) for part in term.parts))
        case Not():
            return negation(_after(term.body, code))
        case Repeat():
            rest = repeat(term.body, max(term.low - 1, 0), None if term.high is None else term.high - 1)
            return seq(_after(term.body, code), rest)
        case Multiple():
            return _multiple_after(term, chr(code))
    raise TypeError(f"a {type(term).__name__} has no derivative")


def _union(parts: list[Term]) -> Term:
    # Sort the options, so that equal sets of them are interned as one state.
    united = alt(*parts)
    return alt(*sorted(united.parts, key=id)) if isinstance(united, Alt) else united


def _multiple_after(term: Multiple, char: str) -> Term:
    if char == "." and not term.in_fraction:
        return make(Multiple, term.divisor, term.scale, term.remainder, True)
    if char not in "0123456789":
        return NOTHING
    if term.in_fraction and term.scale == 0:
        return term if char == "0" else NOTHING
    remainder = (term.remainder * 10 + int(char)) % term.divisor
    return make(Multiple, term.divisor, term.scale - term.in_fraction, remainder, term.in_fraction)
