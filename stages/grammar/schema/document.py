"""Normalizes a user's schema into the one form that both the grammar writer and the validator read.

Every keyword stays in its place, except beside `nullable`, so a JSON pointer means the same as in the original.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote, unquote, urldefrag, urljoin

from ..refusal import invalid, place, pointer_of, quoted, read_json

Draft = Literal[7, 2019, 2020]

ONE_SCHEMA = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "not", "if", "then", "else"),
    *("items", "additionalItems", "unevaluatedItems", "contains"),
)
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
DYNAMIC_REFS = ("$dynamicRef", "$recursiveRef")

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = (
    *("$schema", "$comment", "$vocabulary", "title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
)
_NAMES = ("$id", "id", "$anchor", "$dynamicAnchor")
_METASCHEMA = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")
_MOVED_TO = "/anyOf/0"
_COPIES = "$copy"
_BASE = "https://schema.invalid/root"


@dataclass(frozen=True)
class Document:
    root: Any
    draft: Draft
    """Drafts 4 and 6 are read as draft 7. They differ from it only in ways that are normalized here."""
    schemas: dict[str, dict[str, Any]]
    """Every subschema that can apply, by its pointer."""
    targets: dict[str, str]
    """Where each schema's `$ref` leads. A reference to a standard metaschema has no entry."""


def read_document(source: str) -> Document:
    root = read_json(source)
    if isinstance(root, str):
        root = read_json(root)
    if not isinstance(root, dict | bool):
        raise invalid("a schema must be a JSON object")
    return _Reader(root).read()


def find(root: Any, pointer: str) -> Any:
    """Raises `LookupError` where the pointer leads nowhere."""
    for step in pointer.split("/")[1:]:
        if isinstance(root, list) and step.isascii() and step.isdigit() and len(step) < 10:
            root = root[int(step)]
        elif isinstance(root, dict):
            root = root[step.replace("~1", "/").replace("~0", "~")]
        else:
            raise LookupError(step)
    return root


def _subschemas(schema: dict[str, Any], maps: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for keyword, value in schema.items():
        if keyword in SCHEMA_LISTS and isinstance(value, list):
            yield from ((f"/{keyword}/{index}", each) for index, each in enumerate(value))
        elif keyword in maps and isinstance(value, dict):
            yield from ((pointer_of([keyword, name]), each) for name, each in value.items())
        elif keyword in ONE_SCHEMA:
            yield f"/{keyword}", value


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root = root
        declared = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._draft: Draft = 7 if "/draft-0" in declared else 2019 if "/2019-09/" in declared else 2020
        self._seen: dict[str, tuple[dict[str, Any], str]] = {}
        self._named = {_BASE: ""}
        self._moved: set[tuple[str, str]] = set()
        self._copies: dict[str, str] = {}

    def read(self) -> Document:
        self._index("", self._root, _BASE)
        schemas, targets = self._applicable()
        if self._draft == 2020 and any(isinstance(each.get("items"), list) for each in schemas.values()):
            if any("prefixItems" in each or "$dynamicRef" in each for each in schemas.values()):
                raise invalid("it writes tuples both as `prefixItems` and as a list under `items`. Keep to one draft")
            self._draft = 2019
        # Drop ids and anchors, since many real ones are malformed. Only a dynamic reference still needs them.
        if not any(keyword in each for each in schemas.values() for keyword in DYNAMIC_REFS):
            for pointer, (schema, _) in self._seen.items():
                for keyword in _NAMES:
                    if isinstance(schema.get(keyword), str):
                        del schema[keyword]
                if pointer in targets:
                    schema["$ref"] = "#" + quote(targets[pointer], safe="/$~")
                elif pointer not in schemas:
                    schema.pop("$ref", None)
        return Document(self._root, self._draft, schemas, targets)

    def _index(self, pointer: str, schema: Any, base: str) -> None:
        if not isinstance(schema, dict) or pointer in self._seen:
            return
        _normalize(schema)
        if schema.get("nullable") is True:
            self._moved.update((pointer, keyword) for keyword in _allow_null(schema))
        name = schema.get("$id", schema.get("id"))
        if isinstance(name, str) and not (self._draft == 7 and "$ref" in schema and pointer):
            with suppress(ValueError):
                base, fragment = urldefrag(_joined(base, name))
                self._named.setdefault(f"{base}#{fragment}" if fragment else base, pointer)
                self._named.setdefault(base, pointer)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in schema:
                self._named.setdefault(f"{base}#{schema[keyword]}", pointer)
        self._seen[pointer] = schema, base
        for step, child in _subschemas(schema, SCHEMA_MAPS + _DEFINITIONS):
            self._index(pointer + step, child, base)

    def _applicable(self) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        schemas: dict[str, dict[str, Any]] = {}
        targets: dict[str, str] = {}
        waiting = [""]
        while waiting:
            pointer = waiting.pop()
            if pointer in schemas or pointer not in self._seen:
                continue
            schema, base = self._seen[pointer]
            schemas[pointer] = schema
            if isinstance(reference := schema.get("$ref"), str):
                if (target := self._resolve(reference, base, pointer)) is not None:
                    targets[pointer] = target
                    self._index(target, find(self._root, target), base)
                    waiting.append(target)
                if self._draft == 7:
                    continue
            waiting += (pointer + step for step, _ in _subschemas(schema, SCHEMA_MAPS))
        return schemas, targets

    def _resolve(self, reference: str, base: str, pointer: str) -> str | None:
        # Also try the root: schema generators often give a subschema its own id, and still mean the root by `#`.
        for start in (base, _BASE):
            with suppress(LookupError, ValueError):
                resource, fragment = urldefrag(_joined(start, reference))
                if fragment and not fragment.startswith("/"):
                    return self._named[f"{resource}#{fragment}"]
                for path in (unquote(fragment), fragment):
                    with suppress(LookupError):
                        return self._follow(self._named[resource], path)
        if _METASCHEMA.fullmatch(reference):
            return None
        cause = "which is not a schema in it" if reference.startswith("#") else "and nothing is fetched. Inline it"
        raise invalid(f"`$ref` at {place(pointer + '/$ref')} names {quoted(reference)}, {cause}")

    def _follow(self, pointer: str, fragment: str) -> str:
        """Translate the author's pointer into one in the normalized document. Raises `LookupError`."""
        steps, is_data = fragment.split("/")[1:], False
        for left, step in zip(reversed(range(len(steps))), steps, strict=True):
            if pointer in self._seen:
                is_data |= step in ("const", "enum") or (step in SCHEMA_MAPS + _DEFINITIONS and not left)
            pointer += f"{_MOVED_TO}/{step}" if (pointer, step) in self._moved else f"/{step}"
        found = find(self._root, pointer)
        if not isinstance(found, dict | bool):
            raise LookupError(pointer)
        if is_data and pointer not in self._copies:
            # The target is also data, so copy it: normalizing it could change a value or drop a `title` property.
            self._copies[pointer] = f"/{_COPIES}{len(self._copies)}"
            self._root[self._copies[pointer][1:]] = deepcopy(found)
        return self._copies.get(pointer, pointer)


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)  # urljoin drops a URN.


def _normalize(schema: dict[str, Any]) -> None:
    # Serializers of typed schemas write null for a keyword that is not set.
    for keyword in (*_ANNOTATIONS, *(name for name, value in schema.items() if value is None and name != "const")):
        schema.pop(keyword, None)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    for keyword in ("required", "type"):
        if isinstance(schema.get(keyword), list):
            schema[keyword] = list({json.dumps(each): each for each in schema[keyword]}.values())


def _allow_null(schema: dict[str, Any]) -> Collection[str]:
    """Rewrite OpenAPI's `nullable` in standard keywords. Return the keywords that had to move under `_MOVED_TO`."""
    types = schema.get("type", "null")
    if isinstance(types, list) and "null" not in types:
        types.append("null")
    elif isinstance(types, str) and types != "null":
        schema["type"] = [types, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    if others := {name: schema.pop(name) for name in ("$ref", "allOf", "anyOf", "oneOf", "const") if name in schema}:
        schema["anyOf"] = [others, {"type": "null"}]
    return tuple(others)
