"""Reads EBNF in the dialect that llama.cpp calls GBNF."""

import re
import sys

from ..refusal import MAX_DEPTH, Refusal, invalid, quoted, too_complex, too_deep
from .patterns import MAX_REPEAT
from .terms import ANY_CHAR, NOTHING, Rule, Term, alt, chars, complement, repeat, seq, text

_GAP = re.compile(r"(?:\s|#[^\n]*)*")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_HEAD = re.compile(rf"({_NAME.pattern})\s*::=")
_COUNT = re.compile(r"\{\s*([0-9]{1,12})?\s*(,\s*([0-9]{1,12})?\s*)?\}")
_CODE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8}))")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "b": "\b", "e": "\x1b", "0": "\0"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_ebnf(source: str) -> Term:
    return _Parser(source).parse()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0
        self._rules: dict[str, Rule] = {}
        self._first_seen: dict[str, int] = {}

    def parse(self) -> Term:
        defined: set[str] = set()
        while self._next():
            head = _HEAD.match(self._source, self._at)
            if head is None:
                raise self._error("a rule of the form `name ::= …` is expected")
            if head[1] in defined:
                raise self._error(f"the rule {quoted(head[1])} is defined twice")
            defined.add(head[1])
            rule = self._rule(head[1])
            self._at = head.end()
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
        if gap := _GAP.match(self._source, self._at):
            self._at = gap.end()
        return self._source[self._at : self._at + 1]

    def _skip(self, expected: str) -> bool:
        found = self._source.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def _rule(self, name: str) -> Rule:
        self._first_seen.setdefault(name, self._at)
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
            if (mark := self._next()) in _QUANTIFIERS:
                self._at += 1
                body = repeat(body, *_QUANTIFIERS[mark])
            elif count := _COUNT.match(self._source, self._at):
                low = int(count[1] or 0)
                high = low if not count[2] else int(count[3]) if count[3] else None
                if high is not None and high < low:
                    raise self._error("a count runs backwards")
                if max(low, high or 0) > MAX_REPEAT:
                    raise too_complex(f"it repeats something over {MAX_REPEAT} times")
                self._at = count.end()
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
        if name := _NAME.match(self._source, at):
            rule = self._rule(name[0])
            self._at = name.end()
            return rule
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
        if found := _CODE.match(self._source, at):
            code = int(found[found.lastindex or 0], 16)
            if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
                raise self._error("an escape names no character")
            self._at = found.end()
            return chr(code)
        escaped = self._skip("\\")
        char = self._source[self._at : self._at + 1]
        if not char:
            raise self._error(f"a {quoted(self._source[opened_at])} is never closed", opened_at)
        if escaped and char.isalnum() and char not in _CONTROLS:
            raise self._error("an escape is not supported", at)
        self._at += 1
        return _CONTROLS.get(char, char) if escaped else char
