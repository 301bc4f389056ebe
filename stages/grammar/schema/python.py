"""Writes a tool's parameters as a grammar of Python's keyword arguments, such as `(city="Oslo", exact=True)`."""

import json
from typing import Any

from ..language.patterns import whole_match
from ..language.terms import EMPTY, Term, alt, both, lexeme, seq, text
from .merged import Merged
from .shapes import Literals, Objects, Shapes, Slot, Strings
from .strings import free_string, single_quoted_string
from .writer import JsonGrammar, Punctuation

_IDENTIFIER = whole_match("[A-Za-z_][A-Za-z0-9_]*")
_MARKS = Punctuation(EMPTY, text(", "), text("="), EMPTY)


class PythonArguments(JsonGrammar):
    """Values may be JSON's or Python's, since templates mix them. A string with a pattern or a length takes `"`."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__(shapes, "spaced", has_lexer=False)

    def _root(self, slot: Slot) -> Term:
        objects = (shape for shape in slot.shapes if isinstance(shape, Objects))
        listed = (value for shape in slot.shapes if isinstance(shape, Literals) for value in shape.values)
        return alt(
            *(self._members(shape, 0, "()", _MARKS, text, self._keyword) for shape in objects),
            *map(self._listed_arguments, listed),
        )

    def _listed_arguments(self, value: dict[str, Any]) -> Term:
        parts = [
            part for key, each in value.items() for part in (_MARKS.comma, text(f"{key}="), self._literal(each, 1))
        ]
        return seq(text("("), *parts[1:], text(")"))

    def _keyword(self, names: Term, source: Merged) -> Term:
        if token := self._token(both(names, _IDENTIFIER)):
            return token
        self.unenforced += source.pointers("properties", "patternProperties", "propertyNames")
        return lexeme(_IDENTIFIER)

    def _scalar(self, value: Any) -> Term:
        if isinstance(value, str):
            parts = (json.dumps(part, ensure_ascii=False)[1:-1].replace("'", "\\'") for part in value.split('"'))
            return alt(super()._scalar(value), text("'" + '"'.join(parts) + "'"))
        return alt(super()._scalar(value), text(repr(value)))

    def _strings(self, shape: Strings) -> Term:
        return _in_either_quotes(super()._strings(shape))

    def _key(self, names: Term, source: Merged) -> Term:
        return _in_either_quotes(super()._key(names, source))


def _in_either_quotes(string: Term) -> Term:
    return alt(string, lexeme(single_quoted_string())) if string is lexeme(free_string()) else string
