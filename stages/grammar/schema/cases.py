"""Expands `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies into a list of cases (disjunctive normal form).

A value is valid if it meets every node of some case. A keyword that cannot be expanded is listed as unenforced.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from .document import DYNAMIC_REFS
from .merged import TYPES, Merged
from .nodes import NEVER, Node

_MAX_CASES = 64
"""The most cases that keywords may multiply into. A single `anyOf` may be longer."""
_MAX_BRANCH_PAIRS = 20_000
_MAX_NEGATED_OPTIONS = 8
_MAX_LOOK_DEPTH = 4
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
_NOT_NEGATED = (
    *("oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas", *DYNAMIC_REFS, "format", "multipleOf"),
    *("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("items", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
)


@dataclass(frozen=True)
class Case:
    nodes: tuple[Node, ...] = ()
    unenforced: tuple[str, ...] = ()
    """Pointers to the keywords that were left out."""
    picks: tuple[tuple[Node, int], ...] = ()
    """The branch taken at each `oneOf`. The other branches have yet to be ruled out."""

    def __and__(self, other: "Case") -> "Case":
        nodes = tuple(dict.fromkeys(self.nodes + other.nodes))
        return Case(nodes, self.unenforced + other.unenforced, self.picks + other.picks)


def cases_of(nodes: Sequence[Node]) -> list[Case]:
    return [exact for case in _all_of(nodes) for exact in _exclude_other_branches(case)]


def _all_of(nodes: Iterable[Node]) -> list[Case]:
    found = [Case()]
    for node in nodes:
        found = _product(found, _expand(node), node.pointer)
    return found


def _product(left: list[Case], right: list[Case], pointer: str) -> list[Case]:
    if len(right) <= 1:
        return [a & b for a in left for b in right]
    if len(left) <= _MAX_CASES // 2:
        joined = [case for a in left for b in right if not _is_impossible((case := a & b).nodes, depth=1)]
        if len(joined) <= max(_MAX_CASES, len(right)):
            return joined
    shared = tuple(node for node in right[0].nodes if all(node in case.nodes for case in right))
    return [case & Case(shared, (pointer,)) for case in left]


@cache
def _expand(node: Node) -> list[Case]:
    keywords = node.keywords
    # A case's order of nodes is the order of its properties, so add this node where its `properties` stands.
    found = [Case() if "properties" in keywords else Case((node,))]
    for name, value in keywords.items():
        if name in ("properties", "required"):
            own = Case((node if name == "properties" else Node(node.pointer, {name: value}),))
            found = [case & own for case in found]
        elif name in DYNAMIC_REFS or (name == "$ref" and value is None):
            found = [case & Case(unenforced=(node.at(name),)) for case in found]
        elif name in ("$ref", "allOf"):
            for child in value if name == "allOf" else [value]:
                found = _product(found, _expand(child), node.at(name))
        elif name in ("anyOf", "oneOf"):
            options = [
                case & Case(picks=((node, index),) if name == "oneOf" else ())
                for index, child in enumerate(value)
                for case in _expand(child)
            ]
            found = _product(found, options, node.at(name))
    for name, condition in _conditions(node):
        options = [Case(unenforced=(node.at(name),))] if condition is None else _expand(condition)
        found = _product(found, options, node.at(name))
    return found


def _conditions(node: Node) -> Iterator[tuple[str, Node | None]]:
    """Rewrite `not`, `if` and the dependency keywords each as an `anyOf`, or as None if that is not possible."""
    keywords, here = node.keywords, node.pointer
    if "not" in keywords:
        yield "not", _negated(keywords["not"])
    if "if" in keywords and ("then" in keywords or "else" in keywords):
        failed = _negated(keywords["if"])
        branches = [(keywords["if"], keywords.get("then")), (failed, keywords.get("else"))]
        options = [Node(here, {"allOf": [each for each in branch if each]}) for branch in branches]
        yield "if", failed and Node(here, {"anyOf": options})
    for name in ("dependencies", "dependentRequired", "dependentSchemas"):
        for key, needed in keywords.get(name, {}).items():
            rest = Node(here, {"required": needed}) if isinstance(needed, list) else needed
            present = Node(here, {"type": ["object"], "required": [key], "allOf": [rest]})
            yield name, Node(here, {"anyOf": [Node(here, {"properties": {key: NEVER}}), present]})


@cache
def _negated(node: Node, depth: int = 0) -> Node | None:
    """A node that admits only values which fail `node`. None if it would leave out too many of those values."""
    keywords, here = node.keywords, node.pointer
    if depth > _MAX_LOOK_DEPTH or node.barred_values or node.barred_pattern is not None:
        return None
    if any(name in keywords for name in _NOT_NEGATED):
        return None

    def of_type(kind: str, **more: Any) -> Node:
        return Node(here, {"type": [kind], **more})

    options: list[Node | None] = []
    for name, value in keywords.items():
        if name == "type":
            taken = {*value, *(("number", "integer") if {"number", "integer"} & {*value} else ())}
            options.append(Node(here, {"type": [kind for kind in TYPES if kind not in taken]}))
        elif name in ("enum", "const"):
            values = tuple(value) if name == "enum" else (value,)
            is_scalar = not any(isinstance(each, dict | list) for each in values)
            options.append(Node(here, barred_values=values) if is_scalar else None)
        elif name in _OPPOSITES:
            kind, opposite, step = _OPPOSITES[name]
            options += [] if step < 0 and value == 0 else [of_type(kind, **{opposite: value + step})]
        elif name == "pattern":
            options.append(replace(of_type("string"), barred_pattern=value))
        elif name == "required":
            options += (of_type("object", properties={key: NEVER}) for key in value)
        elif name == "properties":
            for key, child in value.items():
                failed = _negated(child, depth + 1)
                options.append(failed and of_type("object", properties={key: failed}, required=[key]))
        elif name == "not":
            options.append(value)
        elif name in ("$ref", "allOf"):
            options += (child and _negated(child, depth + 1) for child in (value if name == "allOf" else [value]))
        elif name == "anyOf":
            failures = [_negated(child, depth + 1) for child in value]
            options.append(None if None in failures else Node(here, {"allOf": failures}))
    return None if None in options else Node(here, {"anyOf": options})


def _exclude_other_branches(case: Case) -> list[Case]:
    """Narrow a case so that none of its values also meets another branch of a `oneOf`."""
    found = [replace(case, picks=())]
    for holder, picked in case.picks:
        branches = holder.keywords["oneOf"]
        if _are_distinct_constants(holder):
            continue
        unenforced = Case(unenforced=(holder.at("oneOf"),))
        if len(branches) ** 2 > _MAX_BRANCH_PAIRS:
            found = [each & unenforced for each in found]
            continue
        for branch in branches[:picked] + branches[picked + 1 :]:
            narrowed = [new for each in found for new in _apart_from(each, branch, unenforced)]
            found = narrowed if len(narrowed) <= _MAX_NEGATED_OPTIONS else [each & unenforced for each in found]
    return found


def _apart_from(case: Case, branch: Node, unenforced: Case) -> list[Case]:
    overlaps = [other for other in _expand(branch) if not _is_impossible(case.nodes + other.nodes)]
    if not overlaps:
        return [case]
    # If the other branch requires a key that this case never mentions, forbidding that key keeps the two apart.
    own = Merged(case.nodes)
    keys = [next((key for key in Merged(other.nodes).required if key not in own.names), None) for other in overlaps]
    if None not in keys and own.likely_types == ["object"]:
        return [case & Case((Node(branch.pointer, {"type": ["object"], "properties": dict.fromkeys(keys, NEVER)}),))]
    if (failed := _negated(branch)) and not any(other.picks for other in _expand(failed)):
        options = (case & other for other in _expand(failed))
        return [option for option in options if not _is_impossible(option.nodes)]
    return [case & unenforced]


@cache
def _are_distinct_constants(holder: Node) -> bool:
    values = [branch.keywords.get("const", []) for branch in holder.keywords["oneOf"]]
    return not any(isinstance(each, list | dict) for each in values) and len(set(values)) == len(values)


@cache
def _is_impossible(nodes: tuple[Node, ...], depth: int = _MAX_LOOK_DEPTH) -> bool:
    """True only where it is certain that no value meets all the nodes."""
    merged = Merged(nodes)
    if merged.literals is not None:
        return not merged.literals

    def has_no_value(parts: list[Node]) -> bool:
        if NEVER in parts or depth == 0:
            return NEVER in parts
        options = [Case()]
        for part in parts:
            # At depth 1 the caller may be `_expand` itself, and a recursive schema would lead back to it.
            expanded = _expand(part) if depth > 1 else [Case((part,))]
            options = [a & b for a in options for b in expanded] if len(options) * len(expanded) < 256 else options
        return all(_is_impossible(option.nodes, depth - 1) for option in options)

    def is_ruled_out(kind: str) -> bool:
        if merged.has_crossed_bounds(kind):
            return True
        if kind == "object":
            return any(has_no_value(merged.property_nodes(key)) for key in merged.required)
        return kind == "array" and merged.at_least("minItems") > 0 and has_no_value(merged.item_nodes(0))

    return all(map(is_ruled_out, merged.types))
