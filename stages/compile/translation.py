"""Turns each kind of constraint into the grammars that could serve it, the preferred one first."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

from ...schemas.grammar import Grammar, JsonLayout
from ..grammar.language.automata import automaton
from ..grammar.language.ebnf import parse_ebnf
from ..grammar.language.lengths import may_force_long_text
from ..grammar.language.patterns import whole_match
from ..grammar.language.printing import LARK_HEADER, to_ebnf, to_lark
from ..grammar.language.terms import (
    NOTHING,
    Chars,
    Repeat,
    Rule,
    Term,
    Text,
    alt,
    children,
    lexeme,
    reachable,
    rebuilt,
    text,
    without_dead_ends,
)
from ..grammar.refusal import invalid, read_json
from ..grammar.schema.document import read_document
from ..grammar.schema.nodes import Node, graph_of
from ..grammar.schema.shapes import Shapes
from ..grammar.schema.validation import validator_of
from ..grammar.schema.writer import JsonGrammar
from ..grammar.syntax import syntax_of

_MAX_SIMPLE_TERMS = 600
_MAX_SIMPLE_COUNT = 8
_MAX_INLINED_TERMS = 200_000
_LARK_START = re.compile(r"^[ \t]*(?:%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)


def from_schema(source: str, layout: JsonLayout) -> Iterator[Grammar]:
    shapes = shapes_of(source, closed=False)
    written = json_grammar(shapes, layout, has_lexer=True)
    if written.is_simple and len(reachable(written.root)) <= _MAX_SIMPLE_TERMS:
        yield _grammar("xgrammar", written.root, written.unenforced)
    yield _grammar("llguidance", written.root, written.unenforced)
    # The last resort, for a pattern that is too large for llguidance: xgrammar, with such patterns unenforced.
    written = json_grammar(shapes, layout, has_lexer=False)
    yield _grammar("xgrammar", written.root, written.unenforced)


def shapes_of(source: str, *, closed: bool, as_object: bool = False) -> Shapes:
    document = read_document(source)
    validator_of(document)
    root = graph_of(document)
    if as_object:
        # The empty `properties` close a tool's parameters that list none, or the model would invent arguments.
        root = Node("", {"allOf": [root, Node("", {"type": ["object"], "properties": {}})]})
    return Shapes(root, closed=closed)


def json_grammar(shapes: Shapes, layout: JsonLayout, *, has_lexer: bool) -> JsonGrammar:
    written = JsonGrammar(shapes, layout, has_lexer=has_lexer)
    if written.root is NOTHING:
        raise invalid(f"no value can satisfy it: {shapes.why_nothing(written.has_text)}")
    return written


def from_regex(source: str) -> Iterator[Grammar]:
    return _from_regular(regex_term(source))


def regex_term(source: str) -> Term:
    return _satisfiable(whole_match(source))


def from_choice(source: str) -> Iterator[Grammar]:
    choices = read_json(source)
    if not (isinstance(choices, list) and choices and all(isinstance(each, str) for each in choices)):
        raise invalid("it must be a list of one or more strings")
    return _from_regular(alt(*map(text, choices)))


def from_grammar(source: str) -> Iterator[Grammar]:
    if is_lark(source):
        syntax = syntax_of("lark", forces_text=False)  # Lark is not parsed here, so its forced text has no known bound.
        yield Grammar(backend="llguidance", syntax=syntax, source=f"{source}\n{LARK_HEADER}")
        return
    root = ebnf_term(source)
    # llguidance's lexer is greedy, so it reads EBNF correctly only if the whole grammar can become one lexeme.
    if (inlined := _inlined(root)) is not None:
        yield from _from_regular(inlined)
    else:
        yield _grammar("xgrammar", root)


def is_lark(source: str) -> bool:
    return _LARK_START.search(source) is not None


def ebnf_term(source: str) -> Term:
    return _satisfiable(without_dead_ends(parse_ebnf(source)))


def for_xgrammar(term: Term) -> Term:
    """The same language, in the form that xgrammar runs fastest."""
    inlined = _inlined(term)
    return term if inlined is None or _is_simple(inlined) else automaton(inlined) or term


def risky_parts(root: Term) -> Iterator[Grammar]:
    """The parts that can be ambiguous, each as a grammar of its own: rules and nested repeats, innermost first."""
    for term in reversed(reachable(root)):
        may_recur = isinstance(term, Rule) or (isinstance(term, Repeat) and term.high != 1)
        if may_recur and any(isinstance(each, Rule | Repeat) for each in reachable(children(term)[0])):
            yield _grammar("xgrammar", term)


def _from_regular(term: Term) -> Iterator[Grammar]:
    if _is_simple(term):
        yield _grammar("xgrammar", term)
    yield _grammar("llguidance", lexeme(term))
    yield _grammar("xgrammar", for_xgrammar(term))


def _is_simple(term: Term) -> bool:
    """Whether xgrammar will be fast on this term. It tracks every possible parse of a text, so there must be few."""
    terms = reachable(term)
    if len(terms) > _MAX_SIMPLE_TERMS:
        return False
    repeats = [each for each in terms if isinstance(each, Repeat) and each.high != 1]
    are_small = all(
        isinstance(each.body, Chars | Text) and max(each.low, each.high or 0) <= _MAX_SIMPLE_COUNT for each in repeats
    )
    return are_small and _loops(term) <= 1


@cache
def _loops(term: Term) -> int:
    return sum(map(_loops, children(term))) + (isinstance(term, Repeat) and term.high is None)


def _inlined(root: Term) -> Term | None:
    """The same grammar with every rule inlined. None if it is recursive, or would be huge."""
    done: dict[Term, tuple[Term, int]] = {}
    path, on_path = [root], {root}
    while path:
        term = path[-1]
        if pending := next((child for child in children(term) if child not in done and children(child)), None):
            if pending in on_path:
                return None
            path.append(pending)
            on_path.add(pending)
            continue
        parts = [done.get(child, (child, 1)) for child in children(term)]
        size = 1 + sum(each for _, each in parts)
        if size > _MAX_INLINED_TERMS:
            return None
        done[term] = parts[0] if isinstance(term, Rule) else (rebuilt(term, [each for each, _ in parts]), size)
        on_path.remove(path.pop())
    return done[root][0]


def _satisfiable(term: Term) -> Term:
    if term is NOTHING:
        raise invalid("no text can match it")
    return term


def _grammar(backend: Literal["xgrammar", "llguidance"], root: Term, unenforced: Iterable[str] = ()) -> Grammar:
    is_ebnf = backend == "xgrammar"
    syntax = syntax_of("ebnf" if is_ebnf else "lark", forces_text=not may_force_long_text(root))
    source = to_ebnf(root) if is_ebnf else to_lark(root)
    return Grammar(backend=backend, syntax=syntax, source=source, checked_at_end=tuple(dict.fromkeys(unenforced)))
