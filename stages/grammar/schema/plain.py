"""Writes shapes back as a plain schema, for the tool-call styles that are not JSON and that xgrammar writes itself."""

from typing import Any

from ..language.terms import ANYTHING
from .merged import TYPE_KEYWORDS, Merged
from .shapes import Arrays, Literals, Numbers, Objects, Shape, Shapes, Slot, Strings

_MAX_ITEMS = 1024
_MAX_BOUND = 2**53
_MAX_INLINED = 2000
_WORD_TYPES = {"[True, False]": "boolean", "[None]": "null"}
_QUICK_FORMATS = ("date", "time", "date-time", "uuid", "ipv4")


class PlainSchema:
    """Keeps only the keywords that xgrammar enforces in every style. The others are listed in `unenforced`."""

    def __init__(self, shapes: Shapes, *, sort_keys: bool = False) -> None:
        self._sort_keys = sort_keys
        self.unenforced = list(shapes.unenforced)
        self._open: list[Slot] = []
        self._shared: list[Slot] = []
        self._inlined = 0
        self.root = self._slot(shapes.root)
        definitions = {}
        for index, slot in enumerate(self._shared):  # `_inline` appends to the list during the loop.
            definitions[f"d{index}"] = self._inline(slot)
        if definitions:
            self.root["$defs"] = definitions

    def _slot(self, slot: Slot) -> dict[str, Any]:
        # Inline where possible, because xgrammar picks a value's markup by a `type` that it can see directly.
        if slot not in self._open and self._inlined < _MAX_INLINED:
            return self._inline(slot)
        if slot not in self._shared:
            self._shared.append(slot)
        return {"$ref": f"#/$defs/d{self._shared.index(slot)}"}

    def _inline(self, slot: Slot) -> dict[str, Any]:
        if any(isinstance(shape, Arrays) and shape.rest is slot and not shape.source.nodes for shape in slot.shapes):
            return {}
        self._inlined += 1
        self._open.append(slot)
        options = [self._shape(shape) for shape in slot.shapes]
        self._open.pop()
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _shape(self, shape: Shape) -> dict[str, Any]:
        match shape:
            case Literals():
                is_text = all(isinstance(value, str) for value in shape.values)
                if kind := _WORD_TYPES.get(repr(shape.values)):
                    return {"type": kind}
                return {"type": "string", "enum": shape.values} if is_text else {"enum": shape.values}
            case Strings():
                self._leave_unenforced(shape.source, TYPE_KEYWORDS["string"], also=shape.content is not ANYTHING)
                names = [name for name in shape.source.each("format") if name in _QUICK_FORMATS]
                return {"type": "string", "format": names[0]} if names else {"type": "string"}
            case Numbers():
                return self._numbers(shape)
            case Arrays():
                return self._arrays(shape)
            case Objects():
                return self._objects(shape)

    def _leave_unenforced(self, source: Merged, keywords: tuple[str, ...], *, also: bool = False) -> None:
        self.unenforced += source.pointers(*keywords) or [node.pointer for node in source.nodes if also]

    def _numbers(self, shape: Numbers) -> dict[str, Any]:
        found: dict[str, Any] = {"type": "integer" if shape.whole else "number"}
        for bound, side in ((shape.source.low, "Minimum"), (shape.source.high, "Maximum")):
            if bound and abs(bound.value) < _MAX_BOUND and bound.value == int(bound.value):
                found[f"exclusive{side}" if bound.exclusive else side.lower()] = int(bound.value)
            else:
                self._leave_unenforced(shape.source, (side.lower(), f"exclusive{side}"))
        self._leave_unenforced(shape.source, ("multipleOf",), also=bool(shape.barred))
        return found

    def _arrays(self, shape: Arrays) -> dict[str, Any]:
        self._leave_unenforced(shape.source, ("uniqueItems",))
        found: dict[str, Any] = {"type": "array", "items": self._slot(shape.rest) if shape.rest.shapes else False}
        if shape.prefix:
            self._leave_unenforced(shape.source, ("minItems", "maxItems"))
            return found | {"prefixItems": [self._slot(slot) for slot in shape.prefix]}
        for keyword, count in (("minItems", shape.low), ("maxItems", shape.source.at_most("maxItems"))):
            if count is not None and count <= _MAX_ITEMS:
                found[keyword] = count
            else:
                self._leave_unenforced(shape.source, (keyword,))
        return found

    def _objects(self, shape: Objects) -> dict[str, Any]:
        self._leave_unenforced(shape.source, ("minProperties", "maxProperties", "patternProperties", "propertyNames"))
        others = [self._slot(slot) for _, slot in shape.others if slot.shapes]
        names = sorted(shape.members, key=str.lower) if self._sort_keys else shape.members
        return {
            "type": "object",
            "properties": {name: self._slot(shape.members[name]) for name in names if shape.members[name].shapes},
            "required": list(shape.source.required),
            "additionalProperties": (others[0] if len(others) == 1 else {"anyOf": others}) if others else False,
        }
