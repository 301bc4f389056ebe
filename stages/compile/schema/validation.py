"""The real validator. It never fetches anything, and it asserts the standard formats under every draft."""

import json
from functools import cache
from typing import Any

import jsonschema_rs

from ..language.patterns import search
from ..language.printing import to_ecmascript
from ..refusal import invalid, place, pointer_of, quoted
from .document import ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, Document

_VALIDATORS = {
    7: jsonschema_rs.Draft7Validator,
    2019: jsonschema_rs.Draft201909Validator,
    2020: jsonschema_rs.Draft202012Validator,
}
_LATER_FORMATS = ("uuid", "duration")
_PATTERN_BYTES = 128 * 2**20


def validator_of(document: Document) -> jsonschema_rs.Validator:
    """Refuses a schema that is malformed, or that could not be checked at the end."""
    for schema in document.schemas.values():
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = _readable(schema["pattern"])
        if isinstance(schema.get("patternProperties"), dict):
            schema["patternProperties"] = {_readable(key): each for key, each in schema["patternProperties"].items()}
    try:
        return _build(document.root, document.draft)
    except jsonschema_rs.ValidationError as error:
        raise invalid(_fault(error), str(error)) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise invalid("it is not a JSON schema that can be checked", str(error)) from None


def satisfies(value: Any, schema: dict[str, Any]) -> bool:
    """For a small schema of our own making, without references."""
    return _small_validator(json.dumps(schema)).is_valid(value)


@cache
def _small_validator(source: str) -> jsonschema_rs.Validator:
    return _build(json.loads(source), 2020)


def _build(schema: Any, draft: int) -> jsonschema_rs.Validator:
    return _VALIDATORS[draft](
        schema,
        offline=True,
        validate_formats=True,
        formats={name: _small_validator(json.dumps({"format": name})).is_valid for name in _LATER_FORMATS}
        if draft == 7
        else None,
        pattern_options=jsonschema_rs.FancyRegexOptions(size_limit=_PATTERN_BYTES),
    )


def _readable(pattern: str) -> str:
    """The validator takes strict ECMAScript alone. Browsers and Python take more, such as `\\_`: respell that."""
    if satisfies(pattern, {"format": "regex"}):
        return pattern
    found = search(pattern)
    return (found.exact and to_ecmascript(found.term)) or pattern


def _fault(error: jsonschema_rs.ValidationError) -> str:
    steps = error.instance_path
    if error.kind.name == "$ref" or not steps:
        return "it has a reference or a pattern that cannot be followed"
    keyword, skip = "", False
    for step in steps:
        if not skip and isinstance(step, str):
            keyword = step
        skip = not skip and step in (*SCHEMA_MAPS, "$defs", "definitions")
    where = f"{quoted(keyword)} at {place(pointer_of(steps))}"
    if keyword in ("pattern", "patternProperties") and isinstance(error.instance, str):
        return f"{where} is not a valid regular expression"
    if keyword == "type":
        return f"{where} must be object, array, string, number, integer, boolean or null, or a list of those"
    if keyword in (*ONE_SCHEMA, *SCHEMA_LISTS, *SCHEMA_MAPS):
        return f"{where} does not hold what JSON Schema requires there: valid schemas, in the right container"
    return f"{where} has a value that JSON Schema does not allow"
