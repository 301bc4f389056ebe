"""Which of a request's tools the model may call."""

from typing import Any

from ...schemas.errors import invalid_request
from ...schemas.request import NamedToolChoice, Request
from ...schemas.turn import Tool

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def callable_tools(request: Request) -> tuple[Tool, ...]:
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(request.tools):
        name, place = definition.function.name, f"tools[{index}].function"
        if name in tools:
            raise invalid_request(f"Two tools are named `{name}`.", f"{place}.name")
        param = f"{place}.parameters"
        tools[name] = Tool(name=name, parameters=_object_schema(definition.function.parameters, param), param=param)
    choice = request.tool_choice
    if isinstance(choice, NamedToolChoice):
        if choice.function.name not in tools:
            message = f"`tool_choice` names `{choice.function.name}`, which is not among `tools`."
            raise invalid_request(message, "tool_choice")
        tools = {choice.function.name: tools[choice.function.name]}
    elif choice == "required" and not tools:
        raise invalid_request("`tool_choice: required` needs `tools`.", "tool_choice")
    if choice == "none" or not tools:
        return ()
    if request.messages is None:
        raise invalid_request("`tools` need `messages`: a raw `prompt` has no place for them.", "tools")
    if request.constraint and request.constraint.kind == "structural_tag":
        message = "A structural tag describes the whole turn, so it can't be joined with `tools`. Give one."
        raise invalid_request(message, request.constraint.param)
    return tuple(tools.values())


def _object_schema(parameters: dict[str, Any] | None, param: str) -> dict[str, Any]:
    if not parameters:
        return _NO_ARGUMENTS
    declared = parameters.get("type", "object")
    if declared != "object" and not (isinstance(declared, list) and "object" in declared):
        raise invalid_request(f"`{param}` must describe an object.", f"{param}.type")
    return parameters | {"type": "object"}
