"""Builds the validator for the final check. It fetches nothing, and asserts the standard formats under every draft."""

import json
import re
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
# Syntax that browsers accept and the validator misreads. The last option consumes any other escape whole.
_MISREAD = re.compile(r"\\(?P<angle>[<>])|(?P<shorthand>\\[dDsSwW])-(?!\])|\[\^\](?![^\[]*\])|\\.", re.DOTALL)
_SUSPECT = re.compile(r"\\[<>]|\[\^\](?![^\[]*\])|\\u[Dd][89A-Fa-f]")


def validator_of(document: Document) -> jsonschema_rs.Validator:
    """Refuses a schema that is malformed, or that could not be checked at the end."""
    for schema in document.schemas.values():
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = _readable(schema["pattern"])
    maps = [
        (schema, patterns)
        for schema in document.schemas.values()
        if isinstance(patterns := schema.get("patternProperties"), dict)
    ]
    try:
        for schema, patterns in maps:
            schema["patternProperties"] = _with_readable_keys(patterns)
        return _build(document.root, document.draft)
    except jsonschema_rs.ValidationError as error:
        raise invalid(_explain(error), str(error)) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise invalid("it is not a JSON schema that can be checked", str(error)) from None
    finally:
        for schema, patterns in maps:  # Restore the keys, because the document's pointers use the original ones.
            schema["patternProperties"] = patterns


def has_match(text: str, pattern: str) -> bool:
    return satisfies(text, {"pattern": _readable(pattern)})


def satisfies(value: Any, schema: dict[str, Any]) -> bool:
    """Validate against a small schema that we built ourselves, and that has no references."""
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


def _with_readable_keys(patterns: dict[str, Any]) -> dict[str, Any]:
    readable: dict[str, Any] = {}
    for pattern, schema in patterns.items():
        key = _readable(pattern)
        while key != pattern and (key in patterns or key in readable):
            key += "(?:)"  # Two patterns were rewritten to the same text. This keeps both, with the same meaning.
        readable[key] = schema
    return readable


@cache
def _readable(pattern: str) -> str:
    """Rewrite a pattern so that the validator reads it as browsers do: they accept more, and take `\\<` as `<`."""
    for rewritten in (pattern, _MISREAD.sub(_corrected, pattern)):
        if not _SUSPECT.search(rewritten) and satisfies(rewritten, {"format": "regex"}):
            return rewritten
    found = search(pattern)
    return (found.exact and to_ecmascript(found.term)) or rewritten


def _corrected(found: re.Match[str]) -> str:
    if found["angle"]:
        return found["angle"]
    if found["shorthand"]:
        return found["shorthand"] + r"\-"
    return r"[\s\S]" if found[0] == "[^]" else found[0]


def _explain(error: jsonschema_rs.ValidationError) -> str:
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
