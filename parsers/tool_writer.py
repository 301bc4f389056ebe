"""Writes past calls and their results as the model knows them, for a chat template that has no place for them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .arguments import TYPE_NAMES
from .tool_formats import KeyValueSyntax, LiteralSyntax, ToolFormat


def write_calls(format: ToolFormat, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """The text of one turn's calls, each a name and its arguments. It follows the turn's content.

    Nothing is escaped for the tokenizer, so escape the arguments first. Without `format.parallel`, give one call.
    """
    written = [_call(format, name, arguments, number) for number, (name, arguments) in enumerate(calls)]
    if not written:
        return ""
    between = format.between_calls + (format.opener if format.repeats_opener else "")
    return format.opener + format.before_calls + between.join(written) + format.closer


def write_result(format: ToolFormat, name: str, content: str) -> str:
    """The text of one result, for a message whose role is `format.result.role`."""
    return format.result.before.replace("{name}", name) + content + format.result.after


def _call(format: ToolFormat, name: str, arguments: Mapping[str, Any], number: int) -> str:
    after_name, after_call = format.after_name[0], format.after_call
    if format.key_values:
        joiner = "\n" if after_name.endswith("\n") else ""
        body = joiner.join(_element(format.key_values, key, value) for key, value in arguments.items())
        after_call = after_call if body else after_call.removeprefix(joiner)
    elif format.literals:
        body = _members(format.literals, arguments).join(format.literals.brackets)
    else:
        body = _json(arguments)
    # Kimi K2 counts its calls from 0, as the ids of past calls do. Kimi K3, which has no ids, counts from 1.
    after_name = after_name.replace("#", str(number + (format.past_call_id is None)))
    return format.before_name + name + after_name + body + after_call


def _element(syntax: KeyValueSyntax, key: str, value: Any) -> str:
    kind = TYPE_NAMES.get(type(value), "string")
    attribute = ""
    if syntax.style == "kimi_k3_xml":
        attribute = f' type="{"number" if kind == "integer" else kind}"'
    elif syntax.style.startswith("deepseek"):
        attribute = f' string="{_json(kind == "string")}"'
    if syntax.escapes_keys:
        key = key.replace("&", "&amp;").replace('"', "&quot;")
    text = syntax.padding + (value if isinstance(value, str) else _json(value)) + syntax.padding
    return syntax.before_key + key + syntax.after_key + attribute + syntax.before_value + text + syntax.after_value


def _members(syntax: LiteralSyntax, members: Mapping[str, Any]) -> str:
    keys, comma = (list(members), ", ") if syntax.python else (sorted(members, key=str.lower), ",")
    return comma.join(key + syntax.assign + _literal(syntax, members[key]) for key in keys)


def _literal(syntax: LiteralSyntax, value: Any) -> str:
    if isinstance(value, list):
        return "[" + (", " if syntax.python else ",").join(_literal(syntax, each) for each in value) + "]"
    if not syntax.python:
        if isinstance(value, dict):
            return "{" + _members(syntax, value) + "}"
        return syntax.quotes[0] + value + syntax.quotes[0] if isinstance(value, str) else _json(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(key)}: {_literal(syntax, each)}" for key, each in value.items()) + "}"
    return _json(value) if isinstance(value, str) else repr(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
