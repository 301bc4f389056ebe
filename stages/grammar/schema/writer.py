"""Writes shapes as a grammar of JSON text in one layout."""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

from ....schemas.grammar import JsonLayout
from ..language.automata import automaton, is_void
from ..language.terms import (
    ANY_CHAR,
    ANYTHING,
    EMPTY,
    NOTHING,
    Both,
    Repeat,
    Rule,
    Term,
    alt,
    both,
    lexeme,
    negation,
    one_of,
    optional,
    reachable,
    repeat,
    seq,
    text,
    without_dead_ends,
)
from .formats import ENFORCED_FORMATS, format_term
from .lists import Member, distinct_list, property_list
from .merged import TYPE_KEYWORDS, Merged, identity
from .numbers import decimal_forms, multiples_of, number_term
from .shapes import Arrays, Literals, Numbers, Objects, Shape, Shapes, Slot, Strings
from .strings import counted_string, free_string, string_of

MAX_WHITESPACE = 16
MAX_INDENTED_LEVELS = 16
MAX_COUNT = 1_000_000
"""Lengths above this are left to the final check."""
MAX_UNROLLED = 1024
"""The largest count that may be unrolled into one rule for each step."""
MAX_UNIQUE_CHOICES = 7
_MAX_STEP_WITH_DIGIT_LIMIT = 20


class Punctuation(NamedTuple):
    after_open: Term
    comma: Term
    colon: Term
    before_close: Term


@cache
def _punctuation(layout: JsonLayout, depth: int) -> Punctuation:
    if layout == "indented":
        outer = "\n" + "  " * depth
        return Punctuation(text(outer + "  "), text(f",{outer}  "), text(": "), text(outer))
    if layout == "flexible":
        gap = optional(lexeme(repeat(one_of(" \t\n\r"), 1, MAX_WHITESPACE)))
        return Punctuation(gap, seq(gap, text(","), gap), seq(gap, text(":"), gap), gap)
    space = " " * (layout == "spaced")
    return Punctuation(EMPTY, text("," + space), text(":" + space), EMPTY)


class JsonGrammar:
    """`has_lexer` means that llguidance will run the grammar. For xgrammar, complex terms are turned into automata."""

    def __init__(self, shapes: Shapes, layout: JsonLayout, *, has_lexer: bool) -> None:
        self._layout = layout
        self._has_lexer = has_lexer
        self._rules: dict[tuple[Slot, int], Rule] = {}
        self._waiting: list[tuple[Slot, int]] = []
        self.unenforced = list(shapes.unenforced)
        self.is_simple = True
        """Whether the schema has only keywords that xgrammar enforces directly and with fast masks."""
        root = self._root(shapes.root)
        while self._waiting:
            slot, depth = self._waiting.pop()
            self._rules[slot, depth].body = alt(*(self._shape(shape, depth) for shape in slot.shapes))
        self.root = without_dead_ends(root)

    def has_text(self, slot: Slot) -> bool:
        rule = next((rule for key, rule in self._rules.items() if key[0] is slot), None)
        return bool(slot.shapes) if rule is None else without_dead_ends(rule) is not NOTHING

    def _root(self, slot: Slot) -> Term:
        return self._value(slot, 0)

    def _scalar(self, value: Any) -> Term:
        return text(json.dumps(value, ensure_ascii=False))

    def _value(self, slot: Slot, depth: int) -> Term:
        key = slot, min(depth, MAX_INDENTED_LEVELS) if self._layout == "indented" else 0
        if key not in self._rules:
            self._rules[key] = Rule(NOTHING)
            self._waiting.append(key)
        return self._rules[key]

    def _shape(self, shape: Shape, depth: int) -> Term:
        match shape:
            case Literals():
                scalars = [each for each in shape.values if not isinstance(each, dict | list)]
                nested = [self._literal(each, depth) for each in shape.values if isinstance(each, dict | list)]
                return alt(lexeme(alt(*(self._literal(each, depth) for each in scalars))), *nested)
            case Strings():
                return self._strings(shape)
            case Numbers():
                return self._numbers(shape)
            case Arrays():
                return self._arrays(shape, depth)
            case Objects():
                return self._objects(shape, depth)

    def _literal(self, value: Any, depth: int) -> Term:
        marks = _punctuation(self._layout, depth)
        if isinstance(value, dict):
            items = [seq(self._scalar(key), marks.colon, self._literal(each, depth + 1)) for key, each in value.items()]
        elif isinstance(value, list):
            items = [self._literal(each, depth + 1) for each in value]
        else:
            return self._scalar(value)
        body = seq(*[part for item in items for part in (marks.comma, item)][1:]) if items else NOTHING
        return _enclosed("{}" if isinstance(value, dict) else "[]", body, marks, may_be_empty=not items)

    def _token(self, term: Term) -> Term | None:
        """Convert a term that may have `Both` or `Not` to a form that the backend can run. None if it is too large."""
        self.is_simple = False
        if not self._has_lexer:
            return automaton(term)
        return NOTHING if any(isinstance(each, Both) for each in reachable(term)) and is_void(term) else lexeme(term)

    def _strings(self, shape: Strings) -> Term:
        source, content = shape.source, shape.content
        limit = MAX_COUNT if self._has_lexer else MAX_UNROLLED
        low, high = self._counts(source, "Length", limit, MAX_COUNT if content is ANYTHING else limit)
        if content is ANYTHING:
            if (low, high) == (0, None):
                return lexeme(free_string())
            self.is_simple = False
            return lexeme(free_string(low, high)) if self._has_lexer else counted_string(low, high)
        if token := self._token(string_of(both(content, repeat(ANY_CHAR, low, high)))):
            return token
        self.unenforced += source.pointers("minLength", "maxLength")
        if token := self._token(string_of(content)):
            return token
        names = [name for name in source.each("format") if name in ENFORCED_FORMATS]
        if names and content is format_term(names[0]):
            return lexeme(string_of(content))
        self.unenforced += source.pointers("pattern", "format") or [node.pointer for node in source.nodes]
        return lexeme(string_of(format_term(names[0])) if names else free_string())

    def _counts(
        self, source: Merged, of: str, low_limit: int, high_limit: int, least: int = 0
    ) -> tuple[int, int | None]:
        low, high = max(least, source.at_least(f"min{of}")), source.at_most(f"max{of}")
        if low > low_limit:
            low = 0
            self.unenforced += source.pointers(f"min{of}")
        if high is not None and high > high_limit:
            high = None
            self.unenforced += source.pointers(f"max{of}")
        return low, high

    def _numbers(self, shape: Numbers) -> Term:
        source = shape.source
        steps = [Decimal(repr(step)) for step in source.each("multipleOf") if not (shape.whole and step == 1)]
        term = number_term(source.low, source.high, whole=shape.whole, exponent=not steps and not shape.barred)
        if not (source.low or source.high or steps or shape.barred):
            return lexeme(term)
        unbarred = negation(alt(*map(decimal_forms, shape.barred)))
        if steps:
            self.is_simple = False
            # Limiting the digits too would give the automaton for a large `multipleOf` too many states.
            limited = shape.whole and math.prod(steps) <= _MAX_STEP_WITH_DIGIT_LIMIT
            numbers = number_term(source.low, source.high, whole=shape.whole, exponent=False, limited=limited)
            if token := automaton(both(numbers, unbarred, *map(multiples_of, steps))):
                return token
            self.unenforced += source.pointers("multipleOf")
        if token := self._token(both(term, unbarred)):
            return token
        self.unenforced += source.pointers(*TYPE_KEYWORDS["number"])
        return lexeme(number_term(None, None, whole=shape.whole, exponent=True))

    def _arrays(self, shape: Arrays, depth: int) -> Term:
        marks = _punctuation(self._layout, depth)
        limit = MAX_COUNT if self._has_lexer else MAX_UNROLLED
        low, high = self._counts(shape.source, "Items", limit, limit, shape.low)
        self.is_simple &= max(low, high or 0) <= 16
        if any(shape.source.each("uniqueItems")) and (high is None or high > 1):
            choices = _choices(shape.rest) if not shape.prefix else None
            if choices is not None and len(choices) <= MAX_UNIQUE_CHOICES:
                items = tuple(self._literal(each, depth + 1) for each in choices)
                return _enclosed("[]", distinct_list(items, low, high, marks.comma), marks, may_be_empty=low == 0)
            self.unenforced += shape.source.pointers("uniqueItems")
            high = high if choices is None else min(len(choices), high or len(choices))
        first, *others = [self._value(slot, depth + 1) for slot in (shape.prefix or [shape.rest])][:high] or [NOTHING]
        count = 1 + len(others)
        further = Rule(seq(marks.comma, self._value(shape.rest, depth + 1)))
        tail = repeat(further, max(low - count, 0), None if high is None else high - count)
        for written, item in reversed(list(enumerate(others, start=1))):
            tail = Rule(alt(seq(marks.comma, item, tail), EMPTY if written >= low else NOTHING))
        return _enclosed("[]", seq(first, tail), marks, may_be_empty=low == 0)

    def _objects(self, shape: Objects, depth: int) -> Term:
        return self._members(shape, depth, "{}", _punctuation(self._layout, depth), self._scalar, self._key)

    def _members(
        self,
        shape: Objects,
        depth: int,
        brackets: str,
        marks: Punctuation,
        declared_key: Callable[[str], Term],
        other_key: Callable[[Term, Merged], Term],
    ) -> Term:
        source = shape.source
        limit = max(1, 4 * MAX_UNROLLED // (len(shape.members) + 1))
        low, high = self._counts(source, "Properties", limit, limit)
        members = {
            name: Member(seq(declared_key(name), marks.colon, self._value(slot, depth + 1)), name in source.required)
            for name, slot in shape.members.items()
        }
        other = alt(
            *(seq(other_key(names, source), marks.colon, self._value(slot, depth + 1)) for names, slot in shape.others)
        )
        if other is not NOTHING and low > len(source.required) + 1:
            self.unenforced += source.pointers("minProperties")  # The model could write one undeclared name twice.
        orders = ([members[name] for name in order] for order in shape.orders)
        body = alt(*(property_list(order, other, marks.comma, low, high) for order in orders))
        return _enclosed(brackets, body, marks, may_be_empty=not source.required and low == 0)

    def _key(self, names: Term, source: Merged) -> Term:
        if names is ANYTHING:
            return lexeme(free_string())
        if source.pointers("patternProperties", "propertyNames") or not self._has_lexer:
            token = self._token(string_of(names))
        else:
            token, self.is_simple = lexeme(string_of(names)), False
        if token is None:
            self.unenforced += source.pointers("properties", "patternProperties", "propertyNames")
        return token or lexeme(free_string())


def _enclosed(brackets: str, body: Term, marks: Punctuation, *, may_be_empty: bool) -> Term:
    filled = seq(marks.after_open, body, marks.before_close)
    bare = marks.after_open if isinstance(marks.after_open, Repeat) else EMPTY
    return seq(text(brackets[0]), alt(filled, bare if may_be_empty else NOTHING), text(brackets[1]))


def _choices(slot: Slot) -> list[Any] | None:
    """The slot's distinct values if they are all listed, as by `enum`, or else None."""
    if not all(isinstance(shape, Literals) for shape in slot.shapes):
        return None
    values = (value for shape in slot.shapes if isinstance(shape, Literals) for value in shape.values)
    return list({identity(value): value for value in values}.values())
