"""The verifier's nursery process."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import jsonschema_rs

from ..isolation.forkserver import Handler, serve
from .refusal import Refusal, place, pointer_of, quoted, read_json
from .schema.document import read_document
from .schema.validation import validator_of

_WARM_UP = ["{}", '{"$schema": "/draft-07"}', '{"$schema": "/2019-09/"}', '{"pattern": "a"}']


def find_fault(schema: str, text: str) -> str | None:
    """Why the text is not a valid instance, as a clause. None where it is one."""
    try:
        for value in _readings(text):
            _validator(schema).validate(value)
    except Refusal as refusal:
        return refusal.reason
    except jsonschema_rs.ValidationError as error:
        value, keyword = place(pointer_of(error.instance_path)), place(pointer_of(error.schema_path))
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Required):
            return f"the value at {value} lacks {quoted(error.kind.property)}, which {keyword} asks for"
        if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded):
            return f"the value at {value} takes too long to match against {keyword}"
        return f"the value at {value} breaks the keyword at {keyword}"
    return None


@cache
def _validator(schema: str) -> jsonschema_rs.Validator:
    return validator_of(read_document(schema))


def _readings(text: str) -> Iterator[Any]:
    """Where a name stands twice in one object, most readers keep its last value and some its first."""
    has_repeats = False

    def keeping_the_last(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_repeats
        fields = dict(pairs)
        has_repeats |= len(fields) < len(pairs)
        return fields

    yield read_json(text, keeping_the_last)
    if has_repeats:
        yield read_json(text, lambda pairs: dict(reversed(pairs)))


def _first_fault(checks: list[list[str]]) -> dict[str, Any] | None:
    for index, (schema, text) in enumerate(checks):
        if reason := find_fault(schema, text):
            return {"index": index, "reason": reason}
    return None


def _prepare(_: None) -> Handler:
    for schema in _WARM_UP:  # The metaschemas are then built once, not in every child.
        find_fault(schema, "0")
    return _first_fault


if __name__ == "__main__":
    serve(_prepare)
