"""Writes a term as xgrammar's EBNF or as llguidance's Lark."""

import json
from functools import cache

from .automata import matches_empty
from .terms import Alt, Both, Chars, Lexeme, Not, Repeat, Rule, Seq, Term, Text, children, complement, reachable

# Otherwise llguidance allows just one way to cut forced text into tokens, and the backends' masks would differ.
LARK_HEADER = '%llguidance {"no_forcing": true}\n'


def to_ebnf(root: Term) -> str:
    named = [term for term in reachable(root) if isinstance(term, Rule | Lexeme) or _is_loop(term)]
    names: dict[Term, str] = {term: f"r{index}" for index, term in enumerate(named)}

    def write(term: Term) -> str:
        match term:
            case Text():
                return '"' + "".join(_ebnf_char(ord(char)) for char in term.text) + '"'
            case Chars():
                # xgrammar's quick path for free text needs the class in its negated form.
                negated = term.ranges[-1][1] > 0xFFFF and complement(term.ranges)
                if negated and negated[-1][1] < 128:
                    return "[^" + "".join(f"{_ebnf_char(low)}-{_ebnf_char(high)}" for low, high in negated) + "]"
                return "[" + "".join(f"{_ebnf_char(low)}-{_ebnf_char(high)}" for low, high in term.ranges) + "]"
            case Seq():
                return " ".join(map(write, term.parts))
            case Alt():
                return "(" + " | ".join(map(write, term.parts)) + ")"
            case Repeat() if term not in names:
                return (write(term.body) if isinstance(term.body, Chars) else f"({write(term.body)})") + _count(term)
        return names[term]

    def head(term: Term) -> str:
        most = term.most_chars if isinstance(term, Rule) else None
        return names[term] if most is None else f"{names[term]}[max_chars={most}]"

    def define(term: Term) -> str:
        (body,) = children(term)
        if _is_loop(term):
            return " | ".join(['""', *(f"{write(option)} {names[term]}" for option in children(body))])
        return write(body)

    return "".join([f"root ::= {write(root)}\n", *(f"{head(term)} ::= {define(term)}\n" for term in named)])


def _is_loop(term: Term) -> bool:
    """Whether this is a choice under `*`. That costs xgrammar 25 ms a token, but nothing as a right-recursive rule."""
    return isinstance(term, Repeat) and isinstance(term.body, Alt) and (term.low, term.high) == (0, None)


def to_lark(root: Term) -> str:
    named = [term for term in reachable(root) if isinstance(term, Rule | Lexeme)]
    names: dict[Term, str] = {
        term: f"r{index}" if isinstance(term, Rule) else f"T{index}" for index, term in enumerate(named)
    }

    def write(term: Term, in_lexeme: bool) -> str:
        if isinstance(term, Text):
            return json.dumps(term.text, ensure_ascii=False).replace("\x7f", "\\u007f")
        if isinstance(term, Chars) or (in_lexeme and _is_regex(term)):
            return f"/{_regex(term)}/"
        parts = [] if term in names else [write(child, in_lexeme) for child in children(term)]
        match term:
            case Seq():
                return " ".join(parts)
            case Alt():
                return "(" + " | ".join(parts) + ")"
            case Both():
                return "(" + " & ".join(f"({part})" for part in parts) + ")"
            case Not():
                return f"(/(?s:.*)/ & ~({parts[0]}))"  # `~` alone would admit bytes that are not UTF-8.
            case Repeat():
                return f"({parts[0]}){_count(term)}"
            case Lexeme() if matches_empty(term.body):
                return f"({names[term]})?"  # A lexer never reads an empty lexeme.
        return names[term]

    lines = (f"{names[term]}: {write(term.body, isinstance(term, Lexeme))}\n" for term in named)
    return "".join([LARK_HEADER, f"start: {write(root, False)}\n", *lines])


@cache
def _is_regex(term: Term) -> bool:
    return not isinstance(term, Both | Not) and all(map(_is_regex, children(term)))


def _regex(term: Term) -> str:
    match term:
        case Text():
            return "".join(_regex_char(ord(char)) for char in term.text)
        case Chars(ranges=((low, high),)) if low == high:
            return _regex_char(low)
        case Chars():
            spans = (_regex_char(low) + ("" if low == high else "-" + _regex_char(high)) for low, high in term.ranges)
            return "[" + "".join(spans) + "]"
        case Seq():
            return "".join(map(_regex, term.parts))
        case Alt():
            return "(?:" + "|".join(map(_regex, term.parts)) + ")"
        case Repeat():
            return f"(?:{_regex(term.body)}){_count(term)}"
    raise TypeError(f"a {type(term).__name__} is not part of a regular expression")


def _count(term: Repeat) -> str:
    marks = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return marks.get((term.low, term.high)) or f"{{{term.low},{'' if term.high is None else term.high}}}"


def _regex_char(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def _ebnf_char(code: int) -> str:
    if 32 <= code < 127 and chr(code) not in '"\\[]^-':
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def to_ecmascript(term: Term) -> str | None:
    """A pattern that matches exactly the term's texts, or None if no regular expression can."""
    return f"^(?:{_regex(term)})$".replace("\\x{", "\\u{") if _is_regex(term) else None
