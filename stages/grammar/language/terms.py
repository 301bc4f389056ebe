"""The terms that every grammar is made of.

Build terms with the functions below. They simplify and intern: equal terms are one object, so terms of any size compare
and hash in constant time. The intern table is never cleared, which is safe because a compile child runs only one job.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""Ranges of code points, inclusive at both ends, sorted and disjoint."""

_LAST_CODE = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)


@dataclass(frozen=True, eq=False)
class Text:
    text: str


@dataclass(frozen=True, eq=False)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Seq:
    parts: tuple["Term", ...]


@dataclass(frozen=True, eq=False)
class Alt:
    parts: tuple["Term", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: "Term"
    low: int
    high: int | None


@dataclass(frozen=True, eq=False)
class Both:
    """The intersection of its parts. Like `Not`, it stands only in a lexeme, and only llguidance runs it directly."""

    parts: tuple["Term", ...]


@dataclass(frozen=True, eq=False)
class Not:
    body: "Term"


@dataclass(frozen=True, eq=False)
class Multiple:
    """The remaining digits of a decimal that, times 10**scale, is a multiple of `divisor`. It needs `automaton`."""

    divisor: int
    scale: int
    remainder: int
    in_fraction: bool


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A term without rules, which a lexer reads in one piece."""

    body: "Term"


@dataclass(eq=False, repr=False)
class Rule:
    """The one mutable term: its body is set after it is made, so that it can refer to itself."""

    body: "Term"
    most_chars: int | None = None
    """A length limit that only xgrammar reads. It ends the rule as soon as it can after that many characters."""


Term: TypeAlias = Text | Chars | Seq | Alt | Repeat | Both | Not | Multiple | Lexeme | Rule
_T = TypeVar("_T")


@cache
def _intern(kind: Any, *fields: Any) -> Any:
    return kind(*fields)


def make(kind: type[_T], *fields: object) -> _T:
    made: _T = _intern(kind, *fields)  # type: ignore[arg-type]
    return made


EMPTY: Term = make(Text, "")
NOTHING: Term = make(Alt, ())


def text(value: str) -> Term:
    return make(Text, value)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted([*ranges, _SURROGATES]):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, _LAST_CODE)) if start <= _LAST_CODE else tuple(gaps)


def chars(ranges: Iterable[tuple[int, int]]) -> Term:
    merged = complement(complement(ranges))
    return make(Chars, merged) if merged else NOTHING


def one_of(characters: str) -> Term:
    return chars((ord(char), ord(char)) for char in characters)


def seq(*parts: Term) -> Term:
    flat = tuple(
        each for part in parts for each in (part.parts if isinstance(part, Seq) else (part,)) if each is not EMPTY
    )
    if NOTHING in flat:
        return NOTHING
    return make(Seq, flat) if len(flat) > 1 else flat[0] if flat else EMPTY


def alt(*parts: Term) -> Term:
    flat = tuple(dict.fromkeys(each for part in parts for each in (part.parts if isinstance(part, Alt) else (part,))))
    return flat[0] if len(flat) == 1 else make(Alt, flat)


def repeat(body: Term, low: int = 0, high: int | None = None) -> Term:
    if high is not None and high < low:
        return NOTHING
    if high == 0 or body is EMPTY or (body is NOTHING and low == 0):
        return EMPTY
    return body if body is NOTHING or low == high == 1 else make(Repeat, body, low, high)


def optional(body: Term) -> Term:
    return repeat(body, 0, 1)


ANY_CHAR = chars([(0, _LAST_CODE)])
ANYTHING = repeat(ANY_CHAR)


def both(*parts: Term) -> Term:
    spread = (each for part in parts for each in (part.parts if isinstance(part, Both) else (part,)))
    flat = tuple(dict.fromkeys(each for each in spread if each is not ANYTHING))
    if NOTHING in flat:
        return NOTHING
    return make(Both, flat) if len(flat) > 1 else flat[0] if flat else ANYTHING


def negation(body: Term) -> Term:
    return ANYTHING if body is NOTHING else NOTHING if body is ANYTHING else make(Not, body)


def lexeme(body: Term) -> Term:
    return body if body is NOTHING or isinstance(body, Text) else make(Lexeme, body)


def children(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Seq | Alt | Both):
        return term.parts
    return (term.body,) if isinstance(term, Repeat | Not | Lexeme | Rule) else ()


def reachable(root: Term) -> list[Term]:
    found, seen = [root], {root}
    for term in found:
        for child in children(term):
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def rebuilt(term: Term, parts: list[Term]) -> Term:
    """A term of the same kind, with `parts` as its children. A rule is returned unchanged."""
    match term:
        case Seq():
            return seq(*parts)
        case Alt():
            return alt(*parts)
        case Both():
            return both(*parts)
        case Not():
            return negation(parts[0])
        case Lexeme():
            return lexeme(parts[0])
        case Repeat():
            return repeat(parts[0], term.low, term.high)
    return term


def without_dead_ends(root: Term) -> Term:
    """Cut every branch that no text can finish, so that a model cannot walk into one. May give `NOTHING`."""
    terms = reachable(root)
    users: dict[Term, list[Term]] = {term: [] for term in terms}
    waiting: dict[Term, int] = {}
    for term in terms:
        needed = set(children(term))
        for child in needed:
            users[child].append(term)
        is_free = not isinstance(term, Alt | Rule | Repeat) or (isinstance(term, Repeat) and term.low == 0)
        waiting[term] = len(needed) if isinstance(term, Seq) else 0 if is_free else 1
    alive = [term for term in terms if waiting[term] == 0]
    for term in alive:
        for user in users[term]:
            waiting[user] -= 1
            if waiting[user] == 0:
                alive.append(user)
    if len(alive) == len(terms):
        return root

    @cache
    def cut(term: Term) -> Term:
        if waiting[term] > 0:
            return NOTHING
        return rebuilt(term, [cut(child) for child in children(term)]) if isinstance(term, Seq | Alt | Repeat) else term

    for term in alive:
        if isinstance(term, Rule):
            term.body = cut(term.body)
    return cut(root)
