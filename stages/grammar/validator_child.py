"""The validator's forkserver: its children check finished messages against their schemas.

The caches here have no limit of their own, because a child exits once it has grown.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import jsonschema_rs

from ..isolation.forkserver import Handler, serve
from .refusal import Refusal, place, pointer_of, quoted, read_json
from .schema.document import read_document
from .schema.validation import validator_of

_WARM_UP = ["{}", '{"$schema": "/draft-07"}', '{"$schema": "/2019-09/"}', '{"pattern": "a"}']


def find_violation(schema: str, text: str) -> str | None:
    """Why the text does not satisfy the schema, as a clause for a message. None if it does."""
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
    """Parse the text, twice if an object repeats a key: most readers keep its last value, and some its first."""
    has_repeats = False

    def keeping_the_last(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal has_repeats
        fields = dict(pairs)
        has_repeats |= len(fields) < len(pairs)
        return fields

    yield read_json(text, keeping_the_last)
    if has_repeats:
        yield read_json(text, lambda pairs: dict(reversed(pairs)))


def _first_violation(checks: list[list[str]]) -> dict[str, Any] | None:
    for index, (schema, text) in enumerate(checks):
        if reason := find_violation(schema, text):
            return {"index": index, "reason": reason}
    return None


def _prepare(_: None) -> Handler:
    for schema in _WARM_UP:  # Build the metaschemas before forking, so that the children inherit them.
        find_violation(schema, "0")
    return _first_violation


if __name__ == "__main__":
    serve(_prepare)
