"""Which of a request's tools the model may call."""

from typing import Any

from ...schemas.errors import invalid_request
from ...schemas.messages import AllowedToolsChoice, NamedToolChoice
from ...schemas.request import Request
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
    if not isinstance(choice, str):
        named = [choice] if isinstance(choice, NamedToolChoice) else choice.allowed_tools.tools
        names = [each.function.name for each in named]
        for name in names:
            if name not in tools:
                raise invalid_request(f"`tool_choice` names `{name}`, which is not among `tools`.", "tool_choice")
        tools = {name: tool for name, tool in tools.items() if name in names}
    if requires_call(request) and not tools:
        raise invalid_request("`tool_choice` requires a call, and there is no tool to call.", "tool_choice")
    if choice == "none" or not tools:
        return ()
    if request.messages is None:
        raise invalid_request("`tools` need `messages`: a raw `prompt` has no place for them.", "tools")
    if request.constraint and request.constraint.kind == "structural_tag":
        message = "A structural tag describes the whole turn, so it can't be joined with `tools`. Give one."
        raise invalid_request(message, request.constraint.param)
    return tuple(tools.values())


def requires_call(request: Request) -> bool:
    choice = request.tool_choice
    return (choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else choice) not in ("auto", "none")


def _object_schema(parameters: dict[str, Any] | None, param: str) -> dict[str, Any]:
    if not parameters:
        return _NO_ARGUMENTS
    declared = parameters.get("type", "object")
    if declared != "object" and not (isinstance(declared, list) and "object" in declared):
        raise invalid_request(f"`{param}` must describe an object.", f"{param}.type")
    return parameters | {"type": "object"}
