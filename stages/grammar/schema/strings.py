"""How the characters of a string are written inside JSON's quotes."""

import json
from functools import cache

from ..language.patterns import whole_match
from ..language.terms import (
    ANY_CHAR,
    NOTHING,
    Chars,
    Not,
    Rule,
    Term,
    Text,
    alt,
    both,
    chars,
    children,
    complement,
    lexeme,
    negation,
    one_of,
    rebuilt,
    repeat,
    seq,
    text,
)

QUOTE = text('"')
MAX_COUNTED_CHARS = 128

_MUST_ESCAPE = (*range(32), ord('"'), ord("\\"))
_PLAIN = chars(complement((code, code) for code in _MUST_ESCAPE))
# Any JSON escape of one character. A lone half of a surrogate pair is not allowed.
_ESCAPE = whole_match(
    r'\\(["\\/bfnrt]|u([0-9A-Ca-cEeFf][0-9A-Fa-f]{3}|[Dd][0-7][0-9A-Fa-f]{2}'
    r"|[Dd][89ABab][0-9A-Fa-f]{2}\\u[Dd][C-Fc-f][0-9A-Fa-f]{2}))"
)


def free_string(low: int = 0, high: int | None = None) -> Term:
    return seq(QUOTE, repeat(alt(_PLAIN, _ESCAPE), low, high), QUOTE)


def single_quoted_string() -> Term:
    """`free_string` as Python may also write it. LFM2.5's template leaves newlines and tabs unescaped."""
    plain = chars(complement((code, code) for code in (*range(32), ord("'"), ord("\\"))))
    return seq(text("'"), repeat(alt(plain, _ESCAPE, *map(text, ("\\'", "\n", "\t")))), text("'"))


def counted_string(low: int, high: int | None) -> Term:
    """`free_string` with one rule for each character: xgrammar caches the masks of rules, but not those of a count.

    Each rule's first mask scans the whole vocabulary, so a wide range of lengths becomes one rule with `most_chars`.
    That is as fast as free text until the limit is near, but it counts every character of an escape.
    """
    free = repeat(alt(_PLAIN, _ESCAPE))
    if high is None:
        return seq(QUOTE, _counted(low, low, seq(free, QUOTE)))
    if high - low > MAX_COUNTED_CHARS:
        return seq(QUOTE, Rule(_counted(low, low, free), most_chars=high), QUOTE)
    return seq(QUOTE, _counted(low, high, QUOTE))


def _counted(low: int, high: int, rest: Term) -> Term:
    """Match `high` characters and then `rest`. After `low` characters, the closing quote may end the string early."""
    for count in reversed(range(high)):
        rest = Rule(rest) if not isinstance(rest, Rule) else rest
        rest = Rule(alt(QUOTE if count >= low else NOTHING, seq(_PLAIN, rest), seq(lexeme(_ESCAPE), rest)))
    return rest


def string_of(content: Term) -> Term:
    return seq(QUOTE, _escaped(content), QUOTE)


@cache
def _escaped(term: Term) -> Term:
    """The term as it is written inside JSON quotes. Each character has one form, so no escape can evade a negation."""
    match term:
        case Text():
            return text(json.dumps(term.text, ensure_ascii=False)[1:-1])
        case Chars():
            endings: dict[str, str] = {}
            for code in _MUST_ESCAPE:
                if any(low <= code <= high for low, high in term.ranges):
                    escape = json.dumps(chr(code))[1:-1]
                    endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
            plain = chars(complement([*complement(term.ranges), *((code, code) for code in _MUST_ESCAPE)]))
            return alt(plain, *(seq(text(start), one_of(last)) for start, last in endings.items()))
        case Not():
            return both(repeat(_escaped(ANY_CHAR)), negation(_escaped(term.body)))
    return rebuilt(term, [_escaped(child) for child in children(term)])
