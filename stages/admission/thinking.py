"""Translates a request's thinking switch and effort into the variables that each family's chat template reads."""

from typing import Any

from ...schemas.request import Request

_THREE_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_KIMI_LEVELS = {"minimal": "low", "medium": "high", "xhigh": "max"}


def thinking_switch(request: Request) -> bool | None:
    """Whether the request turns thinking on or off. None leaves it to the template."""
    for name in ("enable_thinking", "thinking"):
        if isinstance(switch := request.chat_template_kwargs.get(name), bool):
            return switch
    return None if request.reasoning_effort is None else request.reasoning_effort != "none"


def thinking_variables(request: Request, family: str) -> dict[str, Any]:
    """Template variables, under every family's name. The request's own `chat_template_kwargs` override them."""
    variables: dict[str, Any] = {}
    if (switch := thinking_switch(request)) is not None:
        variables = {"enable_thinking": switch, "thinking": switch, "thinking_mode": "enabled"}
        if not switch:
            variables |= {"thinking_mode": "disabled", "thinking_budget": 0}
    if effort := request.reasoning_effort:
        variables["reasoning_effort"] = _THREE_LEVELS.get(effort, effort)
        if family == "mistral":  # Its template accepts only these two levels.
            variables["reasoning_effort"] = "high" if switch else "none"
        if effort != "none":
            variables["thinking_effort"] = _KIMI_LEVELS.get(effort, effort)
    return variables
