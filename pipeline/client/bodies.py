"""Encodes Python values as request bodies, and parses answers into Pydantic models."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ...schemas.results import Result
from ...schemas.subjects import NAME_RULE, is_name
from .errors import NotParsed, not_sent
from .schemas import schema_of

Body = Mapping[str, Any] | bytes
M = TypeVar("M", bound=BaseModel)


def checked_name(what: str, name: str) -> str:
    if not (isinstance(name, str) and is_name(name)):
        raise not_sent("invalid_request", f"The {what} must be {NAME_RULE}, not {name!r:.200}.", what)
    return name


def encode(body: Body) -> bytes:
    """A Pydantic class stands for its JSON schema, and an instance, such as a result's message, for its fields."""
    if isinstance(body, bytes):
        return body
    if not isinstance(body, Mapping):
        raise not_sent("invalid_request", f"The body must be a mapping or bytes, not {type(body).__name__}.")
    if _is_model(model := body.get("response_format")):
        body = {**body, "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": model}}}
    try:
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError, RecursionError):
        raise not_sent("invalid_request", "The body has a cycle, or a key that JSON cannot hold.") from None
    # Half a surrogate pair becomes its JSON escape, so that admission can name the field.
    return text.encode(errors="backslashreplace")


def instance_of(model: type[M], result: Result) -> M:
    if result.shortened:
        raise NotParsed("The answer was closed early. `result.shortened` says where, and its text is valid.", result)
    if result.finish_reason != "stop" and result.shortened is None:
        raise NotParsed(f"The request ended with `{result.finish_reason}`, so it has no whole answer.", result)
    try:
        return model.model_validate_json((result.message and result.message.content) or "")
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, (model.__name__, *problem["loc"])))
        raise NotParsed(f"The answer does not fit {where}: {problem['msg']}", result) from error


def _is_model(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseModel)


def _plain(value: Any) -> Any:
    if _is_model(value):
        return schema_of(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise not_sent("invalid_request", f"The body holds a {type(value).__name__}, which JSON cannot hold.")
