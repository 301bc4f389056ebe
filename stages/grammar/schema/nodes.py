"""Builds a graph of subschemas, with references resolved and each draft's keywords renamed to those of 2020-12."""

from dataclasses import dataclass, field
from typing import Any

from ..refusal import invalid, place, pointer_of
from .document import DYNAMIC_REFS, ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, Document, find

_SINCE_2019 = (
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
    *("minContains", "maxContains"),
)
_UNKNOWN_TO = {
    7: (*_SINCE_2019, *DYNAMIC_REFS, "prefixItems"),
    2019: ("$dynamicRef", "prefixItems"),
    2020: ("$recursiveRef", "additionalItems"),
}
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")


@dataclass(eq=False, repr=False)
class Node:
    """One subschema. `keywords` are as in the schema, with each nested subschema replaced by its `Node`."""

    pointer: str
    keywords: dict[str, Any] = field(default_factory=dict)
    # JSON Schema has no keyword for these two. They come from negating `enum` and `pattern`.
    barred_values: tuple[Any, ...] = ()
    barred_pattern: str | None = None

    def at(self, keyword: str) -> str:
        return f"{self.pointer}/{keyword}"


NEVER = Node("", {"type": []})


def graph_of(document: Document) -> Node:
    nodes = {pointer: Node(pointer) for pointer in document.schemas}

    def node_at(pointer: str) -> Node:
        return nodes.get(pointer) or (NEVER if find(document.root, pointer) is False else Node(pointer))

    for pointer, schema in document.schemas.items():
        keywords = nodes[pointer].keywords
        for name, value in schema.items():
            here = f"{pointer}/{name}"
            if name in _UNKNOWN_TO[document.draft] or (document.draft == 7 and "$ref" in schema and name != "$ref"):
                continue
            if name == "$ref":
                keywords[name] = node_at(document.targets[pointer]) if pointer in document.targets else None
            elif name in SCHEMA_LISTS and isinstance(value, list):
                keywords[name] = [node_at(f"{here}/{index}") for index in range(len(value))]
            elif name in SCHEMA_MAPS:
                keywords[name] = {
                    key: each if isinstance(each, list) else node_at(here + pointer_of([key]))
                    for key, each in value.items()
                }
            else:
                keywords[name] = node_at(here) if name in ONE_SCHEMA else value
        _to_draft_2020(keywords)
    checked: set[Node] = set()
    for node in nodes.values():
        _break_loops(node, [], checked)
    return node_at("")


def _to_draft_2020(keywords: dict[str, Any]) -> None:
    rest = keywords.pop("additionalItems", None)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if rest:
            keywords["items"] = rest
    if isinstance(keywords.get("type"), str):
        keywords["type"] = [keywords["type"]]
    if not any(name in keywords for name in (*_IN_PLACE, *DYNAMIC_REFS, "contains")):
        for late, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
            if late in keywords:
                keywords.setdefault(plain, keywords.pop(late))


def _break_loops(node: Node, path: list[Node], checked: set[Node]) -> None:
    """Handle a `$ref` cycle that stays on one value: cut it if it only repeats its conditions, and else refuse it."""
    if node in path:
        loop = path[path.index(node) :]
        used = {name for each in loop for name in each.keywords}
        if used <= {*_IN_PLACE, "$defs", "definitions"} or used & set(_IN_PLACE) - {"$ref", "allOf"}:
            raise invalid(f"`$ref` leads from {place(node.pointer)} back to itself without describing a value")
        for each in reversed(loop):
            if each.keywords.get("$ref") in loop:
                each.keywords["$ref"] = None
                break
    elif node not in checked:
        for name in _IN_PLACE:
            value = node.keywords.get(name)
            for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
                if isinstance(child, Node):
                    _break_loops(child, [*path, node], checked)
        checked.add(node)
