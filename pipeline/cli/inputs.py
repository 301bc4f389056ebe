"""Prompts, schemas, grammars and request bodies from users' files."""

import json
import re
from typing import Any, BinaryIO

from ...schemas.aliases import CONSTRAINT_ALIASES
from ...schemas.errors import RequestError
from ...schemas.request import load_body
from ..config.text_files import chunks_of, is_readable
from .session import CannotStart

_MAX_CHARS = 64 * 2**20
_IN_AN_ARRAY = re.compile(r"(\s*)\[(.*)\]\s*", re.DOTALL)
_REQUEST_FIELDS = frozenset({"messages", "prompt", "tools", *CONSTRAINT_ALIASES})
_SCHEMA_KEYWORDS = frozenset({"$schema", "$ref", "type", "properties"})
_SHAPING_KEYWORDS = frozenset(
    """
    type enum const $ref $dynamicRef allOf anyOf oneOf not if properties patternProperties additionalProperties
    unevaluatedProperties propertyNames required dependentRequired dependentSchemas dependencies minProperties
    maxProperties items prefixItems unevaluatedItems contains minItems maxItems uniqueItems minLength maxLength
    pattern format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    """.split()  # noqa: SIM905
)


def name_of(file: BinaryIO) -> str:
    return "standard input" if file.name == "<stdin>" else str(file.name)


def read_text(file: BinaryIO, *, may_be_empty: bool = False) -> str:
    text = ""
    for chunk in chunks_of(file):
        text += chunk
        if len(text) > _MAX_CHARS:
            raise CannotStart(f"{name_of(file)} is far larger than a request can be")
    if not is_readable(text):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if not is_readable(line))
        raise CannotStart(f"line {line} of {name_of(file)} is not UTF-8 or UTF-16; save the file as UTF-8")
    if not (text.strip() or may_be_empty):
        raise CannotStart(f"{name_of(file)} is empty")
    return text


def read_json(file: BinaryIO) -> dict[str, Any] | bool:
    """One request or schema. It may stand alone in an array, and a schema may be a bare `true` or `false`."""
    text = read_text(file)
    if text.strip() in ("true", "false"):
        return bool(json.loads(text))
    if alone := _IN_AN_ARRAY.fullmatch(text):
        text = f"{alone[1]} {alone[2]}"  # A space replaces the bracket, so errors keep their line and column.
    try:
        return load_body(text.encode())
    except RequestError as error:
        raise CannotStart(f"{name_of(file)}: {error}".replace("The body", "The file")) from None


def is_request(value: dict[str, Any]) -> bool:
    return bool(value.keys() & _REQUEST_FIELDS) and not value.keys() & _SCHEMA_KEYWORDS


def under_schema(value: dict[str, Any] | bool, file_name: str) -> dict[str, Any]:
    """The request's field for a schema. OpenAI's wrappers are detected, since as schemas they would allow anything."""
    match value:
        case {"type": "json_schema" | "json_object" | "structural_tag"}:
            return {"response_format": value}
        case {"schema": dict(), **others} if _SCHEMA_KEYWORDS.isdisjoint(others):
            return {"response_format": {"type": "json_schema", "json_schema": value}}
        case dict() if value and _SHAPING_KEYWORDS.isdisjoint(value):
            # Most likely a sample of the answer, or a tool's definition.
            raise CannotStart(
                f"{file_name} has no keyword such as `type`, so any JSON would fit it; for that, use {{}}"
            )
        case _:
            return {"structured_outputs": {"json": value}}
