"""A request's messages in the shape that the model's chat template reads."""

import json
import re
from typing import Any

from ...parsers.tool_formats import ToolFormat
from ...schemas.errors import invalid_request
from ...schemas.request import ChatMessage, PastToolCall

Shaped = dict[str, Any]

_THINKING_BLOCKS = re.compile(r"""['"]type['"]\] == ['"]thinking['"]""")
_JOINS_ARGUMENTS = re.compile(r"""\+ *\w+\[['"]function['"]\]\[['"]arguments['"]\](?! *\|)""")


def shape_history(messages: list[ChatMessage], template: str, tools: ToolFormat | None) -> list[Shaped]:
    shaped = [_shape(message, f"messages[{index}]", template) for index, message in enumerate(messages)]
    _link_results(shaped, tools.past_call_id if tools else None)
    return _one_call_each(shaped) if tools and not tools.parallel else shaped


def list_tools(history: list[Shaped], tools: list[Shaped], format: ToolFormat) -> list[Shaped]:
    """Describe the tools at the end of the opening system messages, for a template that does not."""
    sections = ["## Tools\nThese tools are available to you:"]
    for function in (tool["function"] for tool in tools):
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        sections.append(f"### {function['name']}\nDescription: {function.get('description', '')}")
        sections.append(f"Parameters: {parameters}")
    call = f"{format.before_name}NAME{format.after_name[0]}ARGUMENTS{format.after_call}"
    sections.append(
        f"Call a tool in exactly this form, where ARGUMENTS is a JSON object that fits its Parameters:\n"
        f"{format.opener}{call}{format.closer}"
    )
    at = next((index for index, message in enumerate(history) if message["role"] != "system"), len(history))
    return [*history[:at], {"role": "system", "content": "\n\n".join(sections)}, *history[at:]]


def _shape(message: ChatMessage, place: str, template: str) -> Shaped:
    if message.role != "assistant" and message.content is None:
        raise invalid_request(f"`{place}.content` is required.", f"{place}.content")
    if message.role != "assistant" and message.tool_calls:
        raise invalid_request("Only an assistant message can hold `tool_calls`.", f"{place}.tool_calls")
    content = message.content or ""
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    role = "system" if message.role == "developer" and "developer" not in template else message.role
    shaped: Shaped = {"role": role, "content": text}
    shaped |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    if reasoning := message.reasoning or message.reasoning_content:
        shaped |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
        if _THINKING_BLOCKS.search(template):
            shaped["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    if message.tool_calls:
        if "tool_calls" not in template:
            raise invalid_request("This model's chat template has no place for tool calls.", f"{place}.tool_calls")
        as_text = bool(_JOINS_ARGUMENTS.search(template))
        shaped["tool_calls"] = [
            _shape_call(call, f"{place}.tool_calls[{index}].function.arguments", as_text=as_text)
            for index, call in enumerate(message.tool_calls)
        ]
    return shaped


def _shape_call(call: PastToolCall, param: str, *, as_text: bool) -> Shaped:
    arguments: Any = call.function.arguments
    try:
        arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, ensure_ascii=False)
        text.encode()  # Raises if an escape in the JSON was half of a surrogate pair.
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise invalid_request(f"`{param}` must hold a JSON object.", param)
    function = {"name": call.function.name, "arguments": text if as_text else arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _link_results(messages: list[Shaped], id_pattern: str | None) -> None:
    """Give each result its tool's name, and put results in the order of their calls: most templates show no ids."""
    calls: dict[str, tuple[int, Shaped]] = {}
    number = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            calls[call.get("id", "")] = (number, call)
            if id_pattern:
                call["id"] = id_pattern.format(name=call["function"]["name"], number=number)
            number += 1
        if message["role"] == "tool" and message.get("tool_call_id") and message["tool_call_id"] in calls:
            message["call_number"], call = calls[message["tool_call_id"]]
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
    start = 0
    for end, message in enumerate([*messages, {}]):
        if "call_number" not in message:
            messages[start:end] = sorted(messages[start:end], key=lambda result: result.pop("call_number"))
            start = end + 1


def _one_call_each(messages: list[Shaped]) -> list[Shaped]:
    """Give each call its own message, followed by its result, for a template that shows one call per message."""
    split: list[Shaped] = []
    waiting: list[Shaped] = []
    for message in messages:
        if message["role"] == "tool":
            split += [message, *waiting[:1]]
            del waiting[:1]
            continue
        split += waiting
        first, *others = message.get("tool_calls") or [None]
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
        if first:
            message = message | {"tool_calls": [first]}
            if "thinking" in message:  # GPT-OSS's template refuses a call with both thinking and content.
                message["content"] = ""
        split.append(message)
    return split + waiting
