"""Parses GBNF, which is llama.cpp's variant of EBNF."""

import re
import sys

from ..refusal import MAX_DEPTH, Refusal, invalid, quoted, too_complex, too_deep
from .patterns import MAX_REPEAT, QUANTIFIERS, TextParser
from .terms import ANY_CHAR, NOTHING, Rule, Term, alt, chars, complement, repeat, seq, text

_GAP = re.compile(r"(?:\s|#[^\n]*)*")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_HEAD = re.compile(rf"({_NAME.pattern})\s*::=")
_COUNT = re.compile(r"\{\s*([0-9]{1,12})?\s*(,\s*([0-9]{1,12})?\s*)?\}")
_CODE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8}))")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "b": "\b", "e": "\x1b", "0": "\0"}


def parse_ebnf(source: str) -> Term:
    return _Parser(source).parse()


class _Parser(TextParser):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._rules: dict[str, Rule] = {}
        self._first_seen: dict[str, int] = {}

    def parse(self) -> Term:
        defined: set[str] = set()
        while self._next():
            if (head := self._take(_HEAD)) is None:
                raise self._error("a rule of the form `name ::= …` is expected")
            if head[1] in defined:
                raise self._error(f"the rule {quoted(head[1])} is defined twice", head.start())
            defined.add(head[1])
            rule = self._rule(head[1], head.start())
            rule.body = self._options(0)
        for name, at in self._first_seen.items():
            if name not in defined:
                raise self._error(f"the undefined rule {quoted(name)} is used", at)
        if "root" not in defined:
            raise invalid("it has no rule named `root`")
        return self._rules["root"]

    def _error(self, what: str, at: int | None = None) -> Refusal:
        before = self._source[: self._at if at is None else at].split("\n")
        return invalid(f"{what} at line {len(before)}, column {len(before[-1]) + 1}")

    def _next(self) -> str:
        """The next character that is neither space nor comment."""
        self._take(_GAP)
        return self._peek()

    def _rule(self, name: str, at: int) -> Rule:
        self._first_seen.setdefault(name, at)
        return self._rules.setdefault(name, Rule(NOTHING))

    def _options(self, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise too_deep()
        options: list[list[Term]] = [[]]
        while self._next() not in ("", ")") and not _HEAD.match(self._source, self._at):
            if self._skip("|"):
                options.append([])
            else:
                options[-1].append(self._quantified(self._atom(depth)))
        return alt(*(seq(*parts) for parts in options))

    def _quantified(self, body: Term) -> Term:
        for _ in range(MAX_DEPTH):
            if (mark := self._next()) in QUANTIFIERS:
                self._at += 1
                body = repeat(body, *QUANTIFIERS[mark])
            elif count := self._take(_COUNT):
                low = int(count[1] or 0)
                high = low if not count[2] else int(count[3]) if count[3] else None
                if high is not None and high < low:
                    raise self._error("a count runs backwards", count.start())
                if max(low, high or 0) > MAX_REPEAT:
                    raise too_complex(f"it repeats something over {MAX_REPEAT} times")
                body = repeat(body, low, high)
            else:
                return body
        raise too_deep()

    def _atom(self, depth: int) -> Term:
        at = self._at
        if self._skip("("):
            body = self._options(depth + 1)
            if not self._skip(")"):
                raise self._error("a `(` is never closed", at)
            return body
        if self._skip('"'):
            found = []
            while not self._skip('"'):
                found.append(self._char(at))
            return text("".join(found))
        if self._skip("["):
            return self._class(at)
        if self._skip("."):
            return ANY_CHAR
        if name := self._take(_NAME):
            return self._rule(name[0], at)
        raise self._error(f"{quoted(self._source[at])} is not expected")

    def _class(self, opened_at: int) -> Term:
        negated, ranges = self._skip("^"), []
        while not self._skip("]"):
            low = high = self._char(opened_at)
            if not self._source.startswith("-]", self._at) and self._skip("-"):
                high = self._char(opened_at)
            if high < low:
                raise self._error("a range runs backwards", opened_at)
            ranges.append((ord(low), ord(high)))
        return chars(complement(ranges) if negated else ranges)

    def _char(self, opened_at: int) -> str:
        at = self._at
        if found := self._take(_CODE):
            code = int(found[found.lastindex or 0], 16)
            if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
                raise self._error("an escape names no character", at)
            return chr(code)
        escaped = self._skip("\\")
        char = self._peek()
        if not char:
            raise self._error(f"a {quoted(self._source[opened_at])} is never closed", opened_at)
        if escaped and char.isalnum() and char not in _CONTROLS:
            raise self._error("an escape is not supported", at)
        self._at += 1
        return _CONTROLS.get(char, char) if escaped else char
