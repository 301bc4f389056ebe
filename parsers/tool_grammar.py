"""Builds the constraint for a turn with tools: a structural tag that covers everything after reasoning."""

import json
from typing import Any

from ..schemas.errors import RequestError, invalid_request
from ..schemas.grammar import Constraint, JsonLayout
from ..schemas.turn import Tool, Turn
from .tool_formats import KeyValueSyntax, ToolFormat
from .vocabulary import Vocabulary

Node = dict[str, Any]


def turn_constraint(turn: Turn, format: ToolFormat, vocabulary: Vocabulary, layout: JsonLayout) -> Constraint:
    calls = _calls(turn, format)
    if turn.tool_required:
        whole = calls
    elif turn.answer:
        whole = _one_of([calls, _answer(turn.answer)])
    else:
        markup = [
            text
            for text, token in vocabulary.added.items()
            if token in vocabulary.control and any(text in each for each in format.texts)
        ]
        openers = format.openers([tool.name for tool in turn.tools])
        text = {"type": "any_text", "excludes": list(dict.fromkeys([*openers, *markup]))}
        whole = _sequence(text, _optional(calls))
    source = json.dumps({"type": "structural_tag", "format": whole}, ensure_ascii=False)
    return Constraint(kind="structural_tag", source=source, param="tools", layout=layout, composed=True)


def _calls(turn: Turn, format: ToolFormat) -> Node:
    newline = _optional(_text("\n"))
    end: list[Node | str] = [newline, format.after_call.lstrip("\n")] if format.loose_newline else [format.after_call]
    call = _sequence(format.before_name, _one_of([_call(tool, format) for tool in turn.tools]), *end)
    if not (turn.parallel_tool_calls and format.parallel):
        return _sequence(format.opener, call, format.closer)
    if format.repeats_opener:
        return {"type": "plus", "content": _sequence(format.opener, call, newline)}
    return _sequence(format.opener, {"type": "plus", "content": call}, format.closer)


def _call(tool: Tool, format: ToolFormat) -> Node:
    if format.key_values:
        _check_keys(tool, format.key_values)
    style = format.key_values.style if format.key_values else "json"
    arguments = {"type": "json_schema", "json_schema": tool.parameters, "style": style}
    after_name = [_numbered(alias) for alias in format.after_name if alias]
    head = _optional(_one_of(after_name)) if "" in format.after_name else _one_of(after_name)
    return _sequence(tool.name, head, arguments | {"param": tool.param, "tool": tool.name})


def _check_keys(tool: Tool, syntax: KeyValueSyntax) -> None:
    properties = tool.parameters.get("properties")
    if not syntax.escapes_keys and isinstance(properties, dict) and any(syntax.after_key in key for key in properties):
        message = f"In this model's tool calls, a parameter's name can't contain `{syntax.after_key}`."
        raise invalid_request(message, f"{tool.param}.properties")


def _numbered(alias: str) -> Node:
    before, number, after = alias.partition("#")
    return _sequence(before, {"type": "regex", "pattern": "[0-9]{1,6}"}, after) if number else _text(alias)


def _answer(constraint: Constraint) -> Node:
    blame = {"param": constraint.param}
    if constraint.kind == "regex":
        return {"type": "regex", "pattern": constraint.source, **blame}
    if constraint.kind == "grammar":
        return {"type": "grammar", "grammar": constraint.source, **blame}
    try:
        value = json.loads(constraint.source)
    except (ValueError, RecursionError):
        message = f"`{constraint.param}` is a string that does not hold JSON."
        raise RequestError("grammar_invalid", "admission", message, constraint.param) from None
    if constraint.kind == "choice":
        return _one_of([_text(choice) for choice in value])
    return {"type": "json_schema", "json_schema": value, **blame}


def _text(value: str) -> Node:
    return {"type": "const_string", "value": value}


def _sequence(*elements: Node | str) -> Node:
    return {
        "type": "sequence",
        "elements": [_text(each) if isinstance(each, str) else each for each in elements if each],
    }


def _one_of(elements: list[Node]) -> Node:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def _optional(content: Node) -> Node:
    return {"type": "optional", "content": content}
