"""Reads a regular expression: ECMAScript's syntax, with the extras of Python and PCRE that people send."""

import re
import sys
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import regex

from ..refusal import MAX_DEPTH, Refusal, invalid, quoted, too_complex, too_deep
from .automata import matches_empty
from .terms import ANYTHING, EMPTY, NOTHING, Ranges, Term, alt, both, chars, complement, negation, repeat, seq

MAX_REPEAT = 1_000_000

_Anchored: TypeAlias = dict[tuple[bool, bool], Term]
"""A pattern, split by whether a match passes through `^` and through `$`."""
_FREE = (False, False)

_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*((ord(char), ord(char)) for char in _SPACES), (0x2000, 0x200A)),
}
_LINE_ENDS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "a": 7, "b": 8, "0": 0}
_COUNT = re.compile(r"\{(?:([0-9]+)|(?=,[0-9]))(,([0-9]*))?\}")
_CODE = re.compile(r"[xu]\{([0-9A-Fa-f]{1,6})\}|x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})")
_LOW_SURROGATE = re.compile(r"\\u([Dd][C-Fc-f][0-9A-Fa-f]{2})")
_PROPERTY = re.compile(r"[pP](?:\{([\w =&-]+)\}|([A-Z]))")
_POSIX = re.compile(r"\[:([a-z]+):\]")
_FLAGS = re.compile(r"\?([isu]+)([:)])")
_NAMED = re.compile(r"\?:|\?P?<\w+>")
_LOOK = re.compile(r"\?(<?)([=!])")
_BACKREFERENCE = re.compile(r"\\(?:[1-9][0-9]*|k<\w+>)|\(\?P=\w+\)")
_BOUNDARY = re.compile(r"\\[bB]")
_START = re.compile(r"\^|\\A")
_END = re.compile(r"\$|\\[zZ]")
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Search:
    term: Term
    exact: bool
    """False if the term admits more than the pattern does."""


def whole_match(pattern: str) -> Term:
    """The texts that match from start to end. Refuses a pattern that a grammar cannot enforce."""
    return alt(*_Parser(pattern, searching=False).parse().values())


@cache
def search(pattern: str) -> Search:
    """The texts that contain a match anywhere, which is what a schema's `pattern` means."""
    parser = _Parser(pattern, searching=True)
    try:
        return Search(_padded(parser.parse()), parser.exact)
    except Refusal:
        return Search(ANYTHING, exact=False)  # The validator accepted the pattern, so the final check enforces it.


def _padded(found: _Anchored) -> Term:
    pads = {True: EMPTY, False: ANYTHING}
    return alt(*(seq(pads[start], term, pads[end]) for (start, end), term in found.items()))


def _merge(*options: _Anchored) -> _Anchored:
    anchors = dict.fromkeys(key for option in options for key in option)
    return {key: alt(*(option.get(key, NOTHING) for option in options)) for key in anchors}


def _join(left: _Anchored, right: _Anchored) -> _Anchored:
    def beside_anchor(term: Term, anchored: bool) -> Term:
        return term if not anchored else EMPTY if matches_empty(term) else NOTHING

    return _merge(
        *(
            {(starts or late_start, early_end or ends): seq(beside_anchor(a, late_start), beside_anchor(b, early_end))}
            for (starts, early_end), a in left.items()
            for (late_start, ends), b in right.items()
        )
    )


def _repeated(body: _Anchored, low: int, high: int | None) -> _Anchored:
    free = body.get(_FREE, NOTHING)
    if set(body) == {_FREE} or high == 0:
        return {_FREE: repeat(free, low, high)}
    # Only the first and the last repetition can match an anchor.
    middle = {_FREE: repeat(free, max(low - 2, 0), None if high is None else high - 2)}
    return _merge({_FREE: EMPTY} if low == 0 else {}, body if low <= 1 else {}, _join(_join(body, middle), body))


class TextParser:
    """The position in a source text, for the regex parser and the EBNF parser."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0

    def _peek(self) -> str:
        return self._source[self._at : self._at + 1]

    def _skip(self, expected: str) -> bool:
        found = self._source.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def _take(self, expected: re.Pattern[str]) -> re.Match[str] | None:
        found = expected.match(self._source, self._at)
        self._at = found.end() if found else self._at
        return found


class _Parser(TextParser):
    def __init__(self, pattern: str, *, searching: bool) -> None:
        super().__init__(pattern)
        self._searching = searching
        self._flags = ""
        self.exact = True

    def parse(self) -> _Anchored:
        found = self._options(0)
        if self._at < len(self._source):
            raise self._error("a `)` that closes nothing")
        return found

    def _error(self, what: str, at: int | None = None) -> Refusal:
        return invalid(f"the pattern has {what} at character {(self._at if at is None else at) + 1}")

    def _loosely(self, feature: str, at: int, stand_in: Term) -> _Anchored:
        if not self._searching:
            raise self._error(f"{feature}, which is not supported,", at)
        self.exact = False
        return {_FREE: stand_in}

    def _options(self, depth: int) -> _Anchored:
        if depth > MAX_DEPTH:
            raise too_deep()
        options = [self._sequence(depth)]
        while self._skip("|"):
            options.append(self._sequence(depth))
        return _merge(*options)

    def _sequence(self, depth: int) -> _Anchored:
        found: _Anchored = {_FREE: EMPTY}
        conditions = []
        if self._searching and depth == 0 and self._take(_START):
            found = {(True, False): EMPTY}
            # A lookahead straight after `^` is a second condition on the whole text.
            while (holds := self._skip("(?=")) or self._skip("(?!"):
                ahead = _padded(_join(found, self._closed_group(depth)))
                conditions.append(ahead if holds else negation(ahead) if self.exact else ANYTHING)
        run: list[Term] = []  # Unanchored items are joined in one call, as joining each in turn would be quadratic.
        while self._peek() not in ("", "|", ")"):
            item = self._quantified(self._atom(depth))
            if set(item) == {_FREE}:
                run.append(item[_FREE])
            else:
                found, run = _join(_join(found, {_FREE: seq(*run)}), item), []
        found = _join(found, {_FREE: seq(*run)})
        return {(True, True): both(_padded(found), *conditions)} if conditions else found

    def _quantified(self, body: _Anchored) -> _Anchored:
        at = self._at
        if self._peek() in QUANTIFIERS:
            low, high = QUANTIFIERS[self._peek()]
            self._at += 1
        elif count := self._take(_COUNT):
            if any(len(digits) > 7 or int(digits) > MAX_REPEAT for digits in (count[1], count[3]) if digits):
                raise too_complex(f"the pattern repeats over {MAX_REPEAT} times at character {at + 1}")
            low = int(count[1] or 0)
            high = low if not count[2] else int(count[3]) if count[3] else None
        else:
            return body
        if high is not None and high < low:
            raise self._error("a count that runs backwards", at)
        if not self._skip("?") and self._skip("+"):
            self._loosely("a possessive quantifier", at, EMPTY)
        return _repeated(body, low, high)

    def _atom(self, depth: int) -> _Anchored:
        at = self._at
        if self._take(_START):
            return {(True, False): EMPTY}
        if self._take(_END):
            return {(False, True): EMPTY}
        if self._take(_BACKREFERENCE):
            return self._loosely("a backreference", at, ANYTHING)
        if self._take(_BOUNDARY):
            return self._loosely("a word boundary", at, EMPTY)
        if self._peek() in QUANTIFIERS or self._take(_COUNT):
            raise self._error("a quantifier with nothing to repeat", at)
        if self._skip("("):
            return self._group(depth)
        if self._skip("."):
            return {_FREE: chars(complement(() if "s" in self._flags else _LINE_ENDS))}
        return {_FREE: chars(self._class() if self._skip("[") else self._cased(self._member()))}

    def _group(self, depth: int) -> _Anchored:
        at, outer_flags = self._at - 1, self._flags
        if look := self._take(_LOOK):
            stand_in = self._loosely("a lookbehind" if look[1] else "a lookahead", at, EMPTY)
            self._closed_group(depth)
            return stand_in
        if flags := self._take(_FLAGS):
            self._flags += flags[1]
            if flags[2] == ")":
                return {_FREE: EMPTY}
        elif not self._take(_NAMED) and self._peek() == "?":
            raise self._error("a flag or kind of group that is not supported", at)
        found = self._closed_group(depth)
        self._flags = outer_flags
        return found

    def _closed_group(self, depth: int) -> _Anchored:
        at = self._at - 1
        found = self._options(depth + 1)
        if not self._skip(")"):
            raise self._error("a group that is never closed", at)
        return found

    def _class(self) -> Ranges:
        at, negated = self._at - 1, self._skip("^")
        ranges: list[tuple[int, int]] = []
        # ECMAScript closes a class at a leading `]`. Follow Python and PCRE, where it is a member, as authors intend.
        rest = self._source[self._at + 1 :] if self._peek() == "]" else ""
        if "]" in (rest.partition("[")[0] if self._searching else rest) and self._skip("]"):
            ranges.append((ord("]"), ord("]")))
        while not self._skip("]"):
            if not self._peek():
                raise self._error("a `[` that is never closed", at)
            if posix := self._take(_POSIX):
                ranges += (each for each in self._property(posix[1]) if each[1] < 128)
                continue
            first = self._member()
            if _is_single(first) and self._source[self._at + 1 : self._at + 2] not in ("", "]") and self._skip("-"):
                last = self._member()
                if _is_single(last) and last < first:
                    raise self._error("a range that runs backwards", at)
                first = ((first[0][0], last[0][0]),) if _is_single(last) else (*first, (45, 45), *last)
            ranges += first
        cased = self._cased(tuple(ranges))
        return complement(cased) if negated else cased

    def _member(self) -> Ranges:
        at = self._at
        if not self._skip("\\"):
            self._at += 1
            return _single(ord(self._source[at]))
        if found := self._take(_CODE):
            code = int(found[found.lastindex or 0], 16)
            if 0xD800 <= code < 0xDC00 and (low := self._take(_LOW_SURROGATE)):
                code = 0x10000 + (code - 0xD800 << 10) + int(low[1], 16) - 0xDC00
            if code > sys.maxunicode:
                raise self._error("a code point beyond Unicode", at)
            return _single(code)
        if found := self._take(_PROPERTY):
            ranges = self._property(found[1] or found[2])
            return ranges if found[0][0] == "p" else complement(ranges)
        char = self._peek()
        self._at += 1
        if char.lower() in _CLASSES:
            return _CLASSES[char] if char.islower() else complement(_CLASSES[char.lower()])
        if char in _CONTROLS:
            return _single(_CONTROLS[char])
        if not char or (char.isascii() and char.isalnum()):
            raise self._error("an escape that is not supported", at)
        return _single(ord(char))

    def _property(self, name: str) -> Ranges:
        try:
            return _unicode_property(name)
        except regex.error:
            raise self._error(f"the unknown character class {quoted(name)}") from None

    def _cased(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        others = (other for code, other in _case_pairs() if any(low <= code <= high for low, high in ranges))
        return (*ranges, *((other, other) for other in others))


def _single(code: int) -> Ranges:
    return ((code, code),)


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


@cache
def _every_char() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


@cache
def _unicode_property(name: str) -> Ranges:
    return tuple((run.start(), run.end() - 1) for run in regex.finditer(rf"\p{{{name}}}+", _every_char()))


@cache
def _case_pairs() -> list[tuple[int, int]]:
    swapped = ((chr(code), chr(code).swapcase()) for code in range(0x10000))
    return [(ord(char), ord(other)) for char, other in swapped if other != char and other.swapcase() == char]
