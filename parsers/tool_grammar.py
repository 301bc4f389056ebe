"""Builds the constraint for a turn with tools: a structural tag that covers everything after reasoning."""

import json
from collections.abc import Iterator
from typing import Any

from ..schemas.errors import RequestError, invalid_request
from ..schemas.grammar import Constraint, JsonLayout
from ..schemas.turn import Tool, Turn
from .scanner import BLANKS
from .tool_formats import ToolFormat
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
    opener = _one_of([_text(each) for each in format.openers([])]) if format.opener else ""
    if not (turn.parallel_tool_calls and format.parallel):
        return _sequence(opener, format.before_calls, call, format.closer)
    if format.repeats_opener and not format.separator:
        return {"type": "plus", "content": _sequence(opener, call, newline)}
    calls = {"type": "plus", "content": call}
    if format.separator:
        again = _sequence(format.separator, opener if format.repeats_opener else "", call)
        calls = _sequence(call, {"type": "star", "content": again})
    return _sequence(opener, format.before_calls, calls, format.closer)


def _call(tool: Tool, format: ToolFormat) -> Node:
    _check_keys(tool, format)
    syntax = format.key_values or format.literals
    arguments = {"type": "json_schema", "json_schema": tool.parameters, "style": syntax.style if syntax else "json"}
    after_name = [_numbered(alias) for alias in format.after_name if alias]
    head: Node | str = ""
    if after_name:
        head = _optional(_one_of(after_name)) if "" in format.after_name else _one_of(after_name)
    return _sequence(tool.name, head, arguments | {"param": tool.param, "tool": tool.name})


def _check_keys(tool: Tool, format: ToolFormat) -> None:
    """Refuse a name that has no quotes in this format, if the parser could not tell where it starts or ends."""
    elements, literals = format.key_values, format.literals
    for key in _keys(tool.parameters, nested=bool(literals and not literals.python)):
        if elements and not elements.escapes_keys and elements.after_key in key:
            fault = f"contain `{elements.after_key}`"
        elif literals and literals.assign in key:
            fault = f"contain `{literals.assign}`"
        elif literals and (key != key.strip(BLANKS) or key[:1] in ("", literals.brackets[1])):
            fault = f"be empty, begin with `{literals.brackets[1]}`, or have whitespace at an end"
        else:
            continue
        message = f"In this model's tool calls, a parameter's name can't {fault}."
        raise invalid_request(message, f"{tool.param}.properties")


def _keys(schema: Node, *, nested: bool) -> Iterator[str]:
    waiting: list[Any] = [schema]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict) and isinstance(value.get("properties"), dict):
            yield from value["properties"]
        if nested and isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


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
