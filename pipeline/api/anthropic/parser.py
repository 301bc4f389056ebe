"""Translates the body of a Messages call into a chat request."""

from collections.abc import Iterator, Mapping
from typing import Any

from ....schemas.fields import EXTENSIONS, MESSAGES, screen
from ....schemas.limits import check_counts
from ..json_object import JsonObject
from ..translation import Translation, chat_call, reasoning_in
from .encoder import MessageEncoder
from .errors import reword

Json = dict[str, Any]

# Claude Code puts this block first. It changes with each call, and so would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header"
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate(fields: Json, headers: Mapping[str, str], *, model_reasons: bool) -> Translation:
    """Raises `RequestError` or `HttpError`."""
    request, body = chat_request(fields, model_reasons=model_reasons), JsonObject(fields)
    limit = body.need("max_tokens", int)
    if limit < 1:
        raise body.wrong("max_tokens", "must be at least 1.")
    call = chat_call(request | {"max_tokens": limit, "fit_max_tokens": True}, headers, "msg_")
    stops, hides_thinking = request.get("stop", []), body.child("thinking").get("display", str) == "omitted"
    return Translation(call, lambda model: MessageEncoder(call, model, limit, stops, hides_thinking), reword)


def chat_request(fields: Json, *, model_reasons: bool) -> Json:
    """All of the request but its limit on tokens, which `count_tokens` does not have."""
    check_counts(fields)
    body = JsonObject(screen(fields, MESSAGES))
    body.need("messages", list)
    messages = [*_system(body), *(each for message in body.children("messages") for each in _messages(message))]
    request = {name: body.fields[name] for name in ("model", "stream", *EXTENSIONS) if name in body.fields}
    request |= {"messages": messages, **_tools(body)}
    if stops := body.get("stop_sequences", list):
        request["stop"] = stops
    if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        request["continue_final_message"] = True
    output = body.child("output_config", ("format", "effort", "task_budget"))
    if (format := output.child("format")).fields or (format := body.child("output_format")).fields:
        format.one_of("type", ["json_schema"])
        request["response_format"] = {"type": "json_schema", "json_schema": {"schema": format.need("schema", dict)}}
    return _thinking(body, output.one_of("effort", _EFFORTS, "medium"), model_reasons) | request


def _thinking(body: JsonObject, effort: str, model_reasons: bool) -> Json:
    thinking = body.child("thinking")
    kind = thinking.one_of("type", ("enabled", "adaptive", "disabled"), None if thinking.fields else "disabled")
    if kind == "enabled":
        return {"reasoning_effort": effort, "thinking_token_budget": thinking.need("budget_tokens", int)}
    if kind == "adaptive" and model_reasons:
        return {"reasoning_effort": effort}
    if not thinking.fields and not body.fields.keys().isdisjoint(("chat_template_kwargs", "thinking_token_budget")):
        return {}
    # Callers who ask for no thinking read the answer from the first block, so a model that always thinks must hide it.
    return {"reasoning_effort": "none", "include_reasoning": False}


def _system(body: JsonObject) -> Iterator[Json]:
    if isinstance(body.fields.get("system"), list):
        texts = [block.as_text() for block in body.children("system")]
        text = "\n".join(each for each in texts if not each.startswith(_BILLING_BLOCK))
    else:
        text = body.text("system")
    if text:
        yield {"role": "system", "content": text}


def _messages(message: JsonObject) -> Iterator[Json]:
    role = message.one_of("role", ("user", "assistant", "system"))
    if "content" not in message.fields:
        raise message.wrong("content", "is required.")
    if role == "system" or not isinstance(message.fields["content"], list):
        yield {"role": role, "content": message.text("content")}
    elif role == "assistant":
        yield _assistant(message.children("content"))
    else:
        blocks = message.children("content")
        yield from (_result(block) for block in blocks if block.fields.get("type") == "tool_result")
        texts = [_user_text(block) for block in blocks if block.fields.get("type") != "tool_result"]
        if texts or not blocks:
            yield {"role": "user", "content": "\n".join(texts)}


def _user_text(block: JsonObject) -> str:
    match block.fields:
        case {"type": "document", "source": {"type": "text"}}:
            parts = [block.get("title", str), block.get("context", str), block.child("source").need("data", str)]
            return "\n".join(filter(None, parts))
    return block.as_text()


def _result(block: JsonObject) -> Json:
    text = block.text("content")
    if block.get("is_error", bool) and not text.lower().startswith("error"):
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": text}


def _assistant(blocks: list[JsonObject]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.need("type", str):
            case "thinking":
                thoughts.append(block.get("thinking", str) or reasoning_in(block.get("signature", str)))
            case "redacted_thinking":
                pass  # Only the server that wrote it can read it.
            case "tool_use":
                function = {"name": block.need("name", str), "arguments": block.get("input", dict) or {}}
                calls.append({"id": block.need("id", str), "function": function})
            case _:
                texts.append(block.as_text())
    message = {"role": "assistant", "content": "".join(texts), "reasoning": "".join(thoughts) or None}
    return message | ({"tool_calls": calls} if calls else {})


def _tools(body: JsonObject) -> Json:
    tools = []
    for tool in body.children("tools"):
        if tool.fields.get("type", "custom") != "custom":
            raise tool.wrong("type", "names a tool that only Anthropic's models know. Give an `input_schema` instead.")
        function = {"name": tool.need("name", str), "description": tool.get("description", str)}
        tools.append({"function": function | {"parameters": tool.need("input_schema", dict)}})
    choice = body.child("tool_choice", ("type", "name", "disable_parallel_tool_use"))
    kind = choice.one_of("type", (*_TOOL_CHOICES, "tool"), None if choice.fields else "auto")
    return ({"tools": tools} if tools else {}) | {
        "tool_choice": _TOOL_CHOICES.get(kind) or {"function": {"name": choice.need("name", str)}},
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
    }
