"""A request's messages as plain dicts, in the shape that chat templates read."""

import json
from collections.abc import Callable
from typing import Any

from ...schemas.errors import invalid_request
from ...schemas.messages import ChatMessage, PastToolCall

Shaped = dict[str, Any]
History = list[Shaped]
Escape = Callable[[Any], Any]


def shape_history(messages: list[ChatMessage], escape: Escape, id_pattern: str | None) -> History:
    shaped = [_shape(message, f"messages[{index}]", escape) for index, message in enumerate(messages)]
    link_results(shaped, id_pattern)
    return shaped


def text_of(message: ChatMessage) -> str:
    content = message.content or message.refusal or ""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _shape(message: ChatMessage, place: str, escape: Escape) -> Shaped:
    if message.role not in ("assistant", "tool") and message.content is None:
        raise invalid_request(f"`{place}.content` is required.", f"{place}.content")
    if message.role != "assistant" and message.tool_calls:
        raise invalid_request("Only an assistant message can hold `tool_calls`.", f"{place}.tool_calls")
    fields = {"name": message.name, "tool_call_id": message.tool_call_id}
    fields["reasoning"] = (message.reasoning or message.reasoning_content) if message.role == "assistant" else None
    shaped: Shaped = {"role": message.role, "content": escape(text_of(message))}
    shaped |= {name: escape(value) for name, value in fields.items() if value}
    if message.tool_calls:
        shaped["tool_calls"] = [
            _shape_call(call, f"{place}.tool_calls[{index}].function.arguments", escape)
            for index, call in enumerate(message.tool_calls)
        ]
    return shaped


def _shape_call(call: PastToolCall, param: str, escape: Escape) -> Shaped:
    given = call.function.arguments
    text = (given.strip() or "{}") if isinstance(given, str) else json.dumps(given)
    if not text.startswith("{"):
        raise invalid_request(f"`{param}` must hold a JSON object.", param)
    try:
        arguments = escape(json.loads(text))
        json.dumps(arguments, ensure_ascii=False).encode()  # Raises if an escape was half of a surrogate pair.
    except (ValueError, RecursionError):
        # A call that `max_tokens` or a cancel cut off comes back like this, and templates take only objects.
        arguments = {"unparsed_arguments": escape(text)}
    function = {"name": escape(call.function.name), "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": escape(call.id)} if call.id else {})


def link_results(messages: History, id_pattern: str | None) -> None:
    """Give each result its tool's name, and put results in the order of their calls: most templates show no ids."""
    calls: dict[str, tuple[int, Shaped]] = {}
    number = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            calls[call.get("id", "")] = (number, call)
            if id_pattern:
                call["id"] = id_pattern.format(name=call["function"]["name"], number=number)
            number += 1
        if message["role"] == "tool" and message.get("tool_call_id") in calls:
            message["call_number"], call = calls[message["tool_call_id"]]
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
    start = 0
    for end, message in enumerate([*messages, {}]):
        if "call_number" not in message:
            messages[start:end] = sorted(messages[start:end], key=lambda result: result.pop("call_number"))
            start = end + 1


def with_arguments(message: Shaped, arguments: Callable[[Shaped], Any]) -> Shaped:
    """A copy of the message in which `arguments` has replaced the arguments of each call."""
    calls = [
        call | {"function": call["function"] | {"arguments": arguments(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})


def opening_length(history: History) -> int:
    """How many system and developer messages the history begins with."""
    others = (index for index, message in enumerate(history) if message["role"] not in ("system", "developer"))
    return next(others, len(history))
