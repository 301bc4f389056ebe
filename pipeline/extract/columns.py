"""Turns a schema into columns, and an answer into cells. An object's members become columns, and a list stays JSON."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import islice
from typing import Any

_WHOLE_ANSWER = "answer"
_MAX_DEPTH = 12
_MAX_VISITS = 10_000


def columns_of(schema: Any) -> list[str]:
    """The declared fields in the schema's order, so that a field has its column even if no answer holds it."""
    paths = dict.fromkeys(islice(_paths(schema, schema, (), ()), _MAX_VISITS))
    parents = {path[:-1] for path in paths if path}
    return [".".join(path) for path in paths if path and path not in parents]


def _paths(root: Any, schema: Any, path: tuple[str, ...], followed: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    yield path
    if not isinstance(schema, dict) or len(path) > _MAX_DEPTH:
        return
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/") and reference not in followed:
        with suppress(KeyError, TypeError):
            target = reduce(lambda holder, name: holder[name], reference[2:].split("/"), root)
            yield from _paths(root, target, path, (*followed, reference))
    if isinstance(properties := schema.get("properties"), dict):
        for name, each in properties.items():
            yield from _paths(root, each, (*path, name), followed)
    for keyword in ("allOf", "anyOf", "oneOf"):
        for each in options if isinstance(options := schema.get(keyword), list) else ():
            yield from _paths(root, each, path, followed)


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield name or _WHOLE_ANSWER, value
        return
    for key, each in value.items():
        yield from flattened(each, f"{name}.{key}" if name else key)


def field_name(pointer: str) -> str:
    steps = (step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])
    return ".".join(steps) or _WHOLE_ANSWER
