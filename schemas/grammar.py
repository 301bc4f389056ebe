"""A constraint as it was asked for, and the grammar that compile made of it."""

from typing import Literal

from .base import Record, Value

ConstraintKind = Literal["json", "regex", "choice", "grammar", "structural_tag"]
JsonLayout = Literal["spaced", "compact", "indented", "flexible"]


class Constraint(Value):
    kind: ConstraintKind
    source: str
    """JSON text for `json` (a schema), `choice` (a list) and `structural_tag`; otherwise the pattern or the EBNF."""
    param: str
    """The request field to blame in an error."""
    layout: JsonLayout = "spaced"
    composed: bool = False
    """A tag that admission built. Its nodes that have a `param` are validated again on the finished message."""
    closable: bool = False
    """Whether its answer may be closed early, so that its grammar needs an outline."""


class Grammar(Record):
    """A source that has compiled within the limits, and from which any decode worker can build a matcher."""

    backend: Literal["xgrammar", "llguidance"]
    syntax: str
    """How the backend reads `source`."""
    source: str
    checked_at_end: tuple[str, ...] = ()
    control_tokens: tuple[int, ...] = ()
    """The control tokens that the grammar names. No other is ever legal."""
    outline: str | None = None
    """The same grammar in the form that says how to finish a text in the fewest characters."""
    shortest_tokens: int = 0
    """The length of the shortest answer, if reasoning must leave room for it."""
