"""Reduces a schema to the shapes that each value may take, and lists the keywords that those shapes do not enforce."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import combinations
from typing import Any, TypeAlias

from ..language.automata import is_void, matches
from ..language.patterns import search
from ..language.terms import ANY_CHAR, ANYTHING, Term, alt, both, negation, repeat, text
from ..refusal import place
from .cases import cases_of
from .formats import ENFORCED_FORMATS, UNENFORCED_FORMATS, format_term
from .merged import TYPE_KEYWORDS, Merged, type_of
from .nodes import NEVER, Node

_MAX_OVERLAPPING_PATTERNS = 3
_MAX_JOINT_SLOTS = 400
"""The most slots that may combine several subschemas, as their number can explode. Later ones use only their first."""


@dataclass(eq=False, repr=False)
class Slot:
    """A position in the JSON document, with the shapes that its value may take. A recursive schema makes a cycle."""

    nodes: tuple[Node, ...]
    shapes: list["Shape"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Literals:
    values: list[Any]


@dataclass(frozen=True, eq=False)
class Strings:
    source: Merged
    content: Term
    """What `pattern` and `format` admit, whatever the length."""


@dataclass(frozen=True, eq=False)
class Numbers:
    source: Merged
    whole: bool
    barred: list[Decimal]


@dataclass(frozen=True, eq=False)
class Arrays:
    source: Merged
    prefix: list[Slot]
    rest: Slot
    low: int


@dataclass(frozen=True, eq=False)
class Objects:
    source: Merged
    members: dict[str, Slot]
    orders: list[tuple[str, ...]]
    others: list[tuple[Term, Slot]]
    """The undeclared properties, as pairs of a term for their names and the slot for their values."""


Shape: TypeAlias = Literals | Strings | Numbers | Arrays | Objects


class Shapes:
    """An object that lists `properties` gets no others unless its schema says so. With `closed`, even for no name."""

    def __init__(self, root: Node, *, closed: bool) -> None:
        self._closed = closed
        self._slots: dict[tuple[Node, ...], Slot] = {}
        self._waiting: list[tuple[Node, ...]] = []
        self._joint_slots = 0
        self.unenforced: list[str] = []
        self.root = self._slot([root])
        for nodes in self._waiting:  # `_slot` appends to the list during the loop.
            for case in cases_of(nodes):
                shapes = list(self._shapes(Merged(case.nodes)))
                self._slots[nodes].shapes += shapes
                self.unenforced += case.unenforced if shapes else ()

    def why_nothing(self, has_text: Callable[[Slot], bool]) -> str:
        """Explain why no value fits the schema, by following required values from the root to the impossible one."""
        path = [self.root]
        while True:
            needed = (slot for shape in path[-1].shapes for slot in _needed(shape) if not has_text(slot))
            if (below := next(needed, None)) is None or NEVER in below.nodes:
                where = place(path[-1].nodes[0].pointer if path[-1].nodes else "")
                return "it is `false`" if path[-1].nodes == (NEVER,) else f"the keywords at {where} exclude every value"
            if below in path:
                return f"the value at {place(below.nodes[0].pointer)} must hold another like it, without end"
            path.append(below)

    def _slot(self, nodes: Sequence[Node]) -> Slot:
        said = (node for node in map(_behind_references, nodes) if node.keywords or node.barred_values)
        key = (NEVER,) if NEVER in nodes else tuple(dict.fromkeys(said))
        if len(key) > 1 and key not in self._slots:
            self._joint_slots += 1
            if self._joint_slots > _MAX_JOINT_SLOTS:
                self.unenforced += (node.pointer for node in key[1:])
                key = key[:1]
        if key not in self._slots:
            self._slots[key] = Slot(key)
            self._waiting.append(key)
        return self._slots[key]

    def _shapes(self, merged: Merged) -> Iterator[Shape]:
        if merged.literals is not None:
            for kind in {"object", "array"} & set(map(type_of, merged.literals)):
                self.unenforced += merged.pointers(*TYPE_KEYWORDS[kind])
            yield from [Literals(merged.literals)] if merged.literals else []
            return
        kinds = [kind for kind in merged.likely_types if not merged.has_crossed_bounds(kind)]
        kinds = kinds or [kind for kind in merged.types if not merged.has_crossed_bounds(kind)]
        if "object" in kinds and (objects := self._objects(merged)):
            yield objects
        if "array" in kinds:
            yield self._arrays(merged)
        if "string" in kinds:
            yield Strings(merged, self._content(merged))
        if "number" in kinds or "integer" in kinds:
            barred = [value for node in merged.nodes for value in node.barred_values if type(value) in (int, float)]
            yield Numbers(merged, "number" not in kinds, [Decimal(repr(value)) for value in barred])
        if words := merged.admitted([value for value in (True, False, None) if type_of(value) in kinds]):
            yield Literals(words)

    def _content(self, merged: Merged) -> Term:
        parts = []
        for node in merged.nodes:
            if "pattern" in node.keywords:
                found = search(node.keywords["pattern"])
                parts.append(found.term)
                self.unenforced += [] if found.exact else [node.at("pattern")]
            if node.barred_pattern is not None:
                found = search(node.barred_pattern)
                parts += [negation(found.term)] if found.exact else []
                self.unenforced += [] if found.exact else [node.at("pattern")]
            if (name := node.keywords.get("format")) in ENFORCED_FORMATS:
                parts.append(format_term(name))
            elif name in UNENFORCED_FORMATS:
                self.unenforced.append(node.at("format"))
            parts.append(negation(alt(*(text(value) for value in node.barred_values if isinstance(value, str)))))
        return both(*parts)

    def _arrays(self, merged: Merged) -> Arrays:
        self.unenforced += merged.pointers("contains", "minContains", "maxContains") if merged.each("contains") else ()
        self.unenforced += merged.pointers("unevaluatedItems")
        contained = [node.keywords.get("minContains", 1) for node in merged.nodes if "contains" in node.keywords]
        length = max(map(len, merged.each("prefixItems")), default=0)
        rest = merged.item_nodes(length) or ([] if contained else merged.each("unevaluatedItems"))
        prefix = [self._slot(merged.item_nodes(index)) for index in range(length)]
        return Arrays(merged, prefix, self._slot(rest), int(max([merged.at_least("minItems"), *contained])))

    def _objects(self, merged: Merged) -> Objects | None:
        self.unenforced += merged.pointers("unevaluatedProperties")
        allowed = both(*map(self._names, merged.each("propertyNames")))
        members = {
            name: self._slot(merged.property_nodes(name))
            for name in merged.names
            if allowed is ANYTHING or matches(allowed, name)
        }
        if any(name not in members for name in merged.required):
            return None
        undeclared = both(allowed, negation(alt(*map(text, merged.names))))
        declared = [name for name, slot in members.items() if slot is not self._slot([NEVER])]
        is_silent = not merged.pointers("additionalProperties", "patternProperties", "propertyNames", "minProperties")
        lists_some = any(name in declared for names in merged.each("properties") for name in names)
        is_closed = is_silent and (lists_some or (self._closed and {} in merged.each("properties")))
        others = [] if is_closed else list(self._others(merged, undeclared))
        return Objects(merged, members, self._orders(merged, tuple(members)), others)

    def _orders(self, merged: Merged, names: tuple[str, ...]) -> list[tuple[str, ...]]:
        """The allowed orders of properties. If several subschemas declare some, that of `required` is allowed too."""
        is_merged = sum(any(each is not NEVER for each in own.values()) for own in merged.each("properties")) > 1
        required_first = tuple(merged.required | dict.fromkeys(names))
        return [names, required_first] if is_merged and not self._closed and required_first != names else [names]

    def _others(self, merged: Merged, names: Term) -> Iterator[tuple[Term, Slot]]:
        patterns = {pattern: search(pattern) for each in merged.each("patternProperties") for pattern in each}
        if not all(found.exact for found in patterns.values()):
            self.unenforced += merged.pointers("patternProperties", "additionalProperties")
            yield names, self._slot([])
            return
        most_at_once = len(patterns) if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 1
        for met in (each for size in range(most_at_once + 1) for each in combinations(patterns, size)):
            nodes = []
            for node in merged.nodes:
                own = [child for pattern, child in node.keywords.get("patternProperties", {}).items() if pattern in met]
                nodes += own or Merged((node,)).each("additionalProperties")
            nodes = nodes or merged.each("unevaluatedProperties")
            sides = (found.term if pattern in met else negation(found.term) for pattern, found in patterns.items())
            region = both(names, *sides)
            if NEVER not in nodes and not (merged.pointers("patternProperties", "propertyNames") and is_void(region)):
                yield region, self._slot(nodes)

    def _names(self, node: Node) -> Term:
        options = []
        for case in cases_of([node]):
            self.unenforced += case.unenforced
            merged = Merged(case.nodes)
            if merged.literals is not None:
                options += [text(value) for value in merged.literals if isinstance(value, str)]
            elif "string" in merged.types:
                length = repeat(ANY_CHAR, merged.at_least("minLength"), merged.at_most("maxLength"))
                options.append(both(self._content(merged), length))
        return alt(*options)


def _needed(shape: Shape) -> list[Slot]:
    if isinstance(shape, Objects):
        return [shape.members[name] for name in shape.source.required]
    return [*shape.prefix, shape.rest][: shape.low] if isinstance(shape, Arrays) else []


def _behind_references(node: Node) -> Node:
    """Follow bare `$ref`s to their target, so that every use of a definition shares one slot."""
    while list(node.keywords) == ["$ref"] and node.keywords["$ref"]:
        node = node.keywords["$ref"]
    return node
