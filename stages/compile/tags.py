"""Compiles structural tags. Each schema, pattern and grammar inside one is checked, and rewritten by our own writer."""

import json
import re
from typing import Any

from pydantic import ValidationError

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Constraint, Grammar
from ..grammar.language.lengths import may_force_long_text
from ..grammar.language.printing import to_ebnf
from ..grammar.language.terms import Term, text
from ..grammar.refusal import Refusal, invalid, place, pointer_of, quoted, read_json
from ..grammar.schema.plain import PlainSchema
from ..grammar.schema.python import PythonArguments
from ..grammar.schema.writer import MAX_WHITESPACE
from ..grammar.syntax import syntax_of
from .translation import ebnf_term, for_xgrammar, is_lark, json_grammar, regex_term, shapes_of

_SOURCE_FIELDS = {
    "json_schema": "json_schema",
    "qwen_xml_parameter": "json_schema",
    "regex": "pattern",
    "grammar": "grammar",
}
_TEXT_FIELDS = ("value", "begin", "end", "separator", "triggers")
_TOKEN_FIELDS = ("token", "trigger_tokens")
_GEMMA_QUOTE = '<|"|>'


def from_tag(constraint: Constraint, vocabulary: Vocabulary) -> tuple[Grammar, list[Term]]:
    """Return the grammar, and the user's patterns and rules that xgrammar will run as written, for the probe."""
    tag = read_json(constraint.source)
    if not isinstance(tag, dict):
        raise invalid("a structural tag must be a JSON object")
    format = _legacy(tag) if "structures" in tag else tag.get("format")
    if not constraint.composed:
        _check_shape(format)
    rewriter = _Rewriter(constraint, vocabulary)
    source = json.dumps({"type": "structural_tag", "format": rewriter.node(format, "/format")}, ensure_ascii=False)
    grammar = Grammar(
        backend="xgrammar",
        syntax=syntax_of("structural_tag", forces_text=rewriter.forces_text),
        source=source,
        checked_at_end=tuple(dict.fromkeys(rewriter.unenforced)),
        control_tokens=tuple(sorted(rewriter.named & vocabulary.control)),
    )
    return grammar, rewriter.as_written


def _legacy(tag: dict[str, Any]) -> dict[str, Any]:
    structures = tag["structures"]
    if not (isinstance(structures, list) and all(isinstance(each, dict) and "schema" in each for each in structures)):
        raise invalid("`structures` must be a list of objects with `begin`, `schema` and `end`")
    tags = []
    for each in structures:
        schema = read_json(each["schema"]) if isinstance(each["schema"], str) else each["schema"]
        content = {"type": "json_schema", "json_schema": schema}
        tags.append({"type": "tag", "begin": each.get("begin"), "content": content, "end": each.get("end")})
    return {"type": "triggered_tags", "triggers": tag.get("triggers"), "tags": tags}


def _check_shape(format: Any) -> None:
    from xgrammar import StructuralTag  # Imported late, so that a compile child can stub out torch first.

    try:
        StructuralTag.model_validate_json(json.dumps({"format": format}), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        steps, value = ["format"], format
        for step in problem["loc"][1:]:  # `loc` also has the names of union members, which are not in the JSON.
            if (isinstance(value, dict) and step in value and value.get("type") != step) or type(step) is int:
                steps.append(str(step))
                value = value[step]
        what = f"lacks {quoted(str(problem['loc'][-1]))}" if problem["type"] == "missing" else "is of no known form"
        raise invalid(f"the part at {place(pointer_of(steps))} {what}") from None


class _Rewriter:
    def __init__(self, constraint: Constraint, vocabulary: Vocabulary) -> None:
        self._constraint = constraint
        self._vocabulary = vocabulary
        self.unenforced: list[str] = []
        self.named: set[int] = set()
        self.as_written: list[Term] = []
        # A tag that a user wrote can repeat its parts any number of times, so its forced text has no bound.
        self.forces_text = constraint.composed

    def node(self, node: Any, pointer: str) -> Any:
        if isinstance(node, list):
            return [self.node(each, f"{pointer}/{index}") for index, each in enumerate(node)]
        if not isinstance(node, dict):
            return node
        kind = node.get("type", "tag")
        if isinstance(kind, str) and _SOURCE_FIELDS.get(kind) in node:
            return self._blaming(node, pointer)
        self._note_names(node, pointer)
        if kind == "const_string":
            self._note_forced_length(text(node["value"]))
        if kind == "triggered_tags":
            _check_triggers(node, pointer)
        if kind == "or" and not node.get("elements"):
            raise invalid(f"no text can match the empty `or` at {place(pointer)}")
        return {name: self.node(value, pointer + pointer_of([name])) for name, value in node.items()}

    def _note_names(self, node: dict[str, Any], pointer: str) -> None:
        def values(fields: tuple[str, ...]) -> list[Any]:
            return [each for name in fields if name in node for each in _listed(node[name])]

        triggers = [rule[0] for rule in node.get("rules", ()) if isinstance(rule, list) and rule]
        by_token = node.get("type") == "token_dispatch"
        for value in values(_TEXT_FIELDS) + ([] if by_token else triggers):
            if isinstance(value, str):
                self.named.update(token for marker, token in self._vocabulary.added.items() if marker in value)
        for name in values(_TOKEN_FIELDS) + (triggers if by_token else []):
            self.named.add(self._token(name, pointer))

    def _token(self, name: Any, pointer: str) -> int:
        pieces = self._vocabulary.pieces
        token = pieces.index(name.encode()) if isinstance(name, str) and name.encode() in pieces else name
        if not (isinstance(token, int) and 0 <= token < len(pieces) and pieces[token]):
            raise invalid(f"the token {quoted(str(name))} at {place(pointer)} is not one of this model's")
        if token in self._vocabulary.end_tokens:
            raise invalid(f"the token at {place(pointer)} ends the turn. Leave it out: it follows the tag anyway")
        return token

    def _blaming(self, node: dict[str, Any], pointer: str) -> dict[str, Any]:
        param, tool = (node.get("param"), node.get("tool")) if self._constraint.composed else (None, None)
        try:
            rewritten, unenforced = self._leaf(node)
            if unenforced and param is None:
                raise invalid(
                    f"no grammar can enforce the keyword at {place(unenforced[0])}, and a schema inside a tag is not "
                    "checked at the end. Remove the keyword, or use `tools` or `response_format`"
                )
        except Refusal as refusal:
            refusal.param, refusal.tool = param, tool
            if param is None:
                refusal.reason = f"in the {node['type']} at {place(pointer)}, {refusal.reason}"
            raise
        # A tool's pointers start at the root of the request, so that they show which tool is meant.
        start = pointer_of(re.findall(r"[^.\[\]]+", param)) if param and tool else ""
        self.unenforced += (start + each for each in unenforced)
        return rewritten

    def _note_forced_length(self, term: Term) -> Term:
        self.forces_text = self.forces_text and not may_force_long_text(term)
        return term

    def _rewrite_user_term(self, term: Term) -> dict[str, Any]:
        fastest = for_xgrammar(self._note_forced_length(term))
        self.as_written += [term] if fastest is term else []
        return _ebnf(fastest)

    def _leaf(self, node: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        source = node[_SOURCE_FIELDS[node["type"]]]
        if node["type"] == "regex":
            return self._rewrite_user_term(regex_term(source)), []
        if node["type"] == "grammar" and (node.get("syntax") == "lark" or is_lark(source)):
            if "%json" in source:
                raise invalid("`%json` is not enforced inside a tag. Use a `json_schema` part")
            self.forces_text = False
            return {"type": "grammar", "grammar": source, "syntax": "lark"}, []
        if node["type"] == "grammar":
            return self._rewrite_user_term(ebnf_term(source)), []
        if node.get("excludes"):
            raise invalid("`excludes` is not supported beside a schema")
        style = "qwen_xml" if node["type"] == "qwen_xml_parameter" else node.get("style", "json")
        shapes = shapes_of(json.dumps(source), closed=True, as_object="tool" in node)
        written = json_grammar(shapes, self._constraint.layout, has_lexer=False)
        self._note_forced_length(written.root)
        if style == "json":
            return _ebnf(written.root), written.unenforced
        if style == "python":
            written = PythonArguments(shapes)
            return _ebnf(written.root), written.unenforced
        if style == "gemma" and _GEMMA_QUOTE in self._vocabulary.added:
            self.named.add(self._vocabulary.added[_GEMMA_QUOTE])
        # Gemma's template sorts the keys of tools and of calls, so that is the order in which the model writes them.
        plain = PlainSchema(shapes, sort_keys=style == "gemma" and "tool" in node)
        styled = {"type": "json_schema", "json_schema": plain.root, "style": style}
        return styled | {"max_whitespace_cnt": MAX_WHITESPACE}, plain.unenforced


def _check_triggers(node: dict[str, Any], pointer: str) -> None:
    for index, tag in enumerate(node["tags"]):
        begin = tag["begin"]
        if not isinstance(begin, str) or sum(begin.startswith(trigger) for trigger in node["triggers"]) != 1:
            raise invalid(f"`begin` at {place(f'{pointer}/tags/{index}')} must start with exactly one of the triggers")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _ebnf(term: Term) -> dict[str, Any]:
    return {"type": "grammar", "grammar": to_ebnf(term)}
