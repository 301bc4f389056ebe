"""The Responses API's kinds of tool, each offered to the model as a plain function."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ....schemas.messages import misplaced_schema
from ..json_object import JsonObject

Json = dict[str, Any]

# Codex offers these unasked. No call to one could be served, so the model is not told of them.
_LEFT_OUT = ("web_search", "image_generation", "tool_search")


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def read_tools(holder: JsonObject, kinds: Sequence[str] = ("function", "custom", "namespace")) -> list[Json]:
    """The tools as a response repeats them."""
    tools = []
    for tool in holder.children("tools"):
        if tool.need("type", str).startswith(_LEFT_OUT):
            continue
        kind = tool.one_of("type", kinds)
        described: Json = {"type": kind, "name": tool.need("name", str), "description": tool.get("description", str)}
        if kind == "namespace":
            described |= {"description": described["description"] or "", "tools": read_tools(tool, kinds[:-1])}
        elif kind == "custom":
            described |= {"format": _format(tool.child("format"))}
        elif name := misplaced_schema(tool.fields):
            raise tool.wrong(name, "holds a schema, which belongs in `parameters`.")
        else:
            described |= {"parameters": tool.get("parameters", dict), "strict": tool.get("strict", bool)}
        tools.append(described)
    return tools


def _format(format: JsonObject) -> Json:
    if format.one_of("type", ("text", "grammar"), "text") == "text":
        return {"type": "text"}
    syntax = format.one_of("syntax", ("lark", "regex"))
    return {"type": "grammar", "syntax": syntax, "definition": format.need("definition", str)}


def flattened(tools: Sequence[Json], namespace: str | None = None) -> Iterator[tuple[str, Json]]:
    """Each tool by the name that the model knows, with its `namespace` added."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from flattened(tool["tools"], tool["name"])
        else:
            yield function_name(tool["name"], namespace), tool | {"namespace": namespace}


def as_functions(tools: Sequence[Json]) -> list[Json]:
    return [
        {"function": {"name": name, "description": tool["description"], "parameters": _parameters(tool)}}
        for name, tool in flattened(tools)
    ]


def _parameters(tool: Json) -> Any:
    if tool["type"] == "function":
        return tool["parameters"]
    text, format = {"type": "string"}, tool["format"]
    if format.get("syntax") == "regex":
        text["pattern"] = f"^(?:{format['definition']})$"
    elif format.get("syntax"):
        text["description"] = f"Text in this grammar:\n{format['definition']}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    try:
        return str(json.loads(arguments)["input"])
    except (ValueError, KeyError):
        return ""  # The call was cut off, and the response's status says so.


def read_choice(body: JsonObject) -> tuple[Any, Any]:
    """`tool_choice` as a response repeats it, and as a chat request has it."""
    if not isinstance(body.fields.get("tool_choice"), dict):
        mode = body.one_of("tool_choice", ("auto", "none", "required"), "auto")
        return mode, mode
    choice = body.child("tool_choice")
    if choice.one_of("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
        return _named(choice)
    mode, named = choice.one_of("mode", ("auto", "required"), "auto"), list(map(_named, choice.children("tools")))
    return (
        {"type": "allowed_tools", "mode": mode, "tools": [repeated for repeated, _ in named]},
        {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [function for _, function in named]}},
    )


def _named(choice: JsonObject) -> tuple[Json, Json]:
    kind, name = choice.one_of("type", ("function", "custom")), choice.need("name", str)
    return {"type": kind, "name": name}, {"function": {"name": function_name(name, choice.get("namespace", str))}}
