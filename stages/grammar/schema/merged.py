"""Combines, keyword by keyword, several subschemas that all apply to one value."""

import math
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from .formats import ENFORCED_FORMATS
from .nodes import Node
from .validation import has_match, satisfies

TYPE_KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

_SCALAR_KEYWORDS = (*TYPE_KEYWORDS["string"], *TYPE_KEYWORDS["number"])
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value)) or ("integer" if value == int(value) else "number")


def identity(value: Any) -> Any:
    """A hashable key that follows JSON Schema's equality: 1 equals 1.0, and does not equal true."""
    if isinstance(value, dict):
        return frozenset((key, identity(each)) for key, each in value.items())
    return type_of(value), tuple(map(identity, value)) if isinstance(value, list) else value


class Merged:
    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes = nodes

    def each(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def pointers(self, *keywords: str) -> tuple[str, ...]:
        return tuple(node.at(name) for node in self.nodes for name in keywords if name in node.keywords)

    def at_least(self, keyword: str) -> int:
        return int(max(self.each(keyword), default=0))

    def at_most(self, keyword: str) -> int | None:
        return min(map(int, self.each(keyword)), default=None)

    @cached_property
    def types(self) -> list[str]:
        """The types that every node allows. If `number` is among them, so is `integer`."""
        lists = [[*each, "integer"] if "number" in each else each for each in self.each("type")]
        return [kind for kind in TYPES if all(kind in each for each in lists)]

    @cached_property
    def likely_types(self) -> list[str]:
        """The types to generate. With no `type`, `properties` also admits strings, but its author means an object."""
        if self.each("type"):
            return self.types
        hinted = [kind for kind, names in TYPE_KEYWORDS.items() if self.pointers(*names)]
        # A format such as `int32` does not imply a string.
        is_text = self.pointers("minLength", "maxLength", "pattern") or ENFORCED_FORMATS & set(self.each("format"))
        return [kind for kind in hinted if kind != "string" or is_text] or self.types

    @cached_property
    def literals(self) -> list[Any] | None:
        """The `enum` and `const` values that every scalar keyword admits. None where there is no such list."""
        lists = [*self.each("enum"), *([each] for each in self.each("const"))]
        if not lists:
            return None
        found = {identity(value): value for value in lists[0]}
        for other in lists[1:]:
            kept = set(map(identity, other))
            found = {key: value for key, value in found.items() if key in kept}
        return self.admitted(list(found.values()))

    def admitted(self, values: list[Any]) -> list[Any]:
        barred = {identity(value) for node in self.nodes for value in node.barred_values}
        values = [value for value in values if type_of(value) in self.types and identity(value) not in barred]
        for check in self._scalar_checks():
            values = [value for value in values if satisfies(value, check)]
        return values

    def _scalar_checks(self) -> Iterator[dict[str, Any]]:
        for node in self.nodes:
            if check := {name: node.keywords[name] for name in _SCALAR_KEYWORDS if name in node.keywords}:
                yield check
            if node.barred_pattern is not None:
                yield {"not": {"type": "string", "pattern": node.barred_pattern}}

    @cached_property
    def low(self) -> Bound | None:
        return max(self._bounds("minimum", "exclusiveMinimum"), default=None)

    @cached_property
    def high(self) -> Bound | None:
        bounds = self._bounds("maximum", "exclusiveMaximum")
        return min(bounds, key=lambda bound: (bound.value, not bound.exclusive), default=None)

    def _bounds(self, inclusive: str, exclusive: str) -> Iterator[Bound]:
        for name in (inclusive, exclusive):
            yield from (Bound(Decimal(repr(value)), name == exclusive) for value in self.each(name))

    def has_crossed_bounds(self, kind: str) -> bool:
        if counted := _COUNTED.get(kind):
            least = max(self.at_least(f"min{counted}"), len(self.required) if kind == "object" else 0)
            return any(most < least for most in self.each(f"max{counted}"))
        if kind not in ("number", "integer") or self.low is None or self.high is None:
            return False
        (low, low_open), (high, high_open) = self.low, self.high
        if kind == "integer":
            first = math.floor(low) + 1 if low_open else math.ceil(low)
            return first >= high if high_open else first > high
        return low >= high if low_open or high_open else low > high

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.each("required") for key in keys)

    @cached_property
    def names(self) -> dict[str, None]:
        """Every property that is mentioned, in the order to write them."""
        return dict.fromkeys(key for keys in self.each("properties") for key in keys) | self.required

    def property_nodes(self, key: str) -> list[Node]:
        found = []
        for node in self.nodes:
            keywords = node.keywords
            own = [keywords["properties"][key]] if key in keywords.get("properties", ()) else []
            own += (
                child for pattern, child in keywords.get("patternProperties", {}).items() if has_match(key, pattern)
            )
            found += own or Merged((node,)).each("additionalProperties")
        return found

    def item_nodes(self, index: int) -> list[Node]:
        found: list[Node] = []
        for node in self.nodes:
            found += node.keywords.get("prefixItems", [])[index : index + 1] or Merged((node,)).each("items")
        return found
