"""Converts one unquoted tool argument to JSON. Only the tool's schema can tell `42` from `"42"`."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from .scanner import BLANKS

_DECLARED_TYPE = re.compile(r'(?:type|string)="(\w+)"')
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some chat templates write these.
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_STRING_OR_NOT = {"true": {"string"}, "false": set(TYPE_NAMES.values())}
_EXACT = ("enum", "const", "pattern", "format")
_MAX_BRANCHES = 256


class ValueReader:
    """Streams a value that can only be a free string. Any other value is written when it is complete."""

    def __init__(
        self, schema: dict[str, Any], key: str, *, head: str, padding: str, write: Callable[[str], None]
    ) -> None:
        branches = list(_branches([_property(each, key) for each in _branches([schema], schema)], schema))
        declared = _DECLARED_TYPE.search(head)
        self._types = {name for each in branches for name in _types(each)}
        if declared:
            self._types = _STRING_OR_NOT.get(declared[1], {declared[1]})
        self._listed = [value for each in branches for value in _values(each)]
        self._exact = any(keyword in each for each in branches for keyword in _EXACT)
        self._streams = self._types == {"string"} and not self._exact
        self.may_be_nested_json = bool(self._types & {"object", "array"}) and "string" not in self._types
        self._first_char = ""
        self._padding = padding
        self._write = write
        self._held: list[str] = []
        self._begun = False
        if self._streams:
            write('"')

    @property
    def is_nested_json(self) -> bool:
        return self.may_be_nested_json and self._first_char in ("{", "[")

    def feed(self, text: str) -> None:
        if not self._streams:
            self._first_char = self._first_char or text.lstrip(BLANKS)[:1]
            self._held.append(text)
            return
        text = "".join(self._held) + text if self._begun else text.removeprefix(self._padding)
        body = text.removesuffix(self._padding)
        self._begun, self._held = True, [text[len(body) :]]
        self._write(_quote(body)[1:-1])

    def close(self) -> None:
        self._write('"' if self._streams else self._convert("".join(self._held)))

    def _convert(self, raw: str) -> str:
        text = raw.removeprefix(self._padding).removesuffix(self._padding)
        bare = raw.strip(BLANKS)
        may_be_string = not self._types or "string" in self._types
        if may_be_string and text in self._listed:
            return _quote(text)
        literal = bare if may_be_string else PYTHON_WORDS.get(bare, bare)
        kind = _type_of(literal)
        if kind and (not self._types or kind in self._types or (kind == "integer" and "number" in self._types)):
            return literal
        if kind and not may_be_string:
            return literal
        # The grammar allows whitespace around an `enum` string, and the string itself may begin or end with some.
        listed = (each for each in self._listed if isinstance(each, str) and each.strip(BLANKS) == bare)
        return _quote(max((each for each in listed if each in raw), key=len, default=bare if self._exact else text))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _type_of(text: str) -> str | None:
    """The JSON type of `text`, or None if it is a string or is not JSON."""
    try:
        return TYPE_NAMES.get(type(json.loads(text, parse_constant=str)))
    except (ValueError, RecursionError):
        return None


def _property(schema: dict[str, Any], key: str) -> Any:
    properties = schema.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else schema.get("additionalProperties")


def _values(schema: dict[str, Any]) -> list[Any]:
    listed = schema.get("enum")
    return [schema["const"]] if "const" in schema else listed if isinstance(listed, list) else []


def _types(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    names = [*names, *(TYPE_NAMES.get(type(value), "string") for value in _values(schema))]
    return [name for name in (*names, "null" if schema.get("nullable") else None) if isinstance(name, str)]


def _branches(schemas: list[Any], root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """These schemas, and every schema that they reach through `$ref`, `anyOf`, `oneOf` or `allOf`."""
    seen: set[int] = set()
    while schemas and len(seen) < _MAX_BRANCHES:
        schema = schemas.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                schemas += schema[keyword]
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            schemas.append(target)
