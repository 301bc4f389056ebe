"""What `Grammar.syntax` says: a notation, and whether decode may ask the backend for forced text."""

from typing import Literal

from ...schemas.grammar import Grammar

_UNFORCED = "+unforced"


def syntax_of(notation: Literal["ebnf", "lark", "structural_tag"], *, forces_text: bool) -> str:
    return notation if forces_text else notation + _UNFORCED


def is_tag(grammar: Grammar) -> bool:
    return grammar.syntax.removesuffix(_UNFORCED) == "structural_tag"


def forces_text(grammar: Grammar) -> bool:
    return not grammar.syntax.endswith(_UNFORCED)
