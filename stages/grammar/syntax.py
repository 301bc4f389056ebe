"""Reads and writes the stored field `Grammar.syntax`: a notation, with a suffix if jump-forward must not be used."""

from typing import Literal

from ...schemas.grammar import Grammar

_UNFORCED = "+unforced"


def syntax_of(notation: Literal["ebnf", "lark", "structural_tag"], *, forces_text: bool) -> str:
    return notation if forces_text else notation + _UNFORCED


def is_tag(grammar: Grammar) -> bool:
    return grammar.syntax.removesuffix(_UNFORCED) == "structural_tag"


def forces_text(grammar: Grammar) -> bool:
    return not grammar.syntax.endswith(_UNFORCED)
