"""Turns input items into chat messages. An output item's id says where it is, so a reference needs no index."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ....schemas.results import Message
from ..json_object import JsonObject
from ..openai.errors import HttpError
from ..translation import reasoning_in
from .tools import custom_arguments, function_name

Json = dict[str, Any]

ID_PREFIX = "resp_"
_ITEM_ID = re.compile(r"(rs|msg|fc)_([0-9a-f]{32})_([0-9]{1,6})")
_KINDS = (
    *("message", "reasoning", "item_reference"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)


class Reference(NamedTuple):
    response_id: str
    kind: str
    number: int
    param: str

    def not_found(self) -> HttpError:
        return _no_such_item(self.param)

    def within(self, message: Message) -> Json:
        """A result joins all of a turn's reasoning, and all its text, so the first item of each kind stands for it."""
        if self.kind == "fc":
            if self.number >= len(calls := message.tool_calls or ()):
                raise self.not_found()
            return {"role": "assistant", "tool_calls": [calls[self.number].model_dump()]}
        key = "reasoning" if self.kind == "rs" else "content"
        if getattr(message, key) is None:
            raise self.not_found()
        return {"role": "assistant"} | ({} if self.number else {key: getattr(message, key)})


def check_references(references: list[Reference]) -> None:
    """A later item of reasoning or text is known only as a part of the first, and so must come with it."""
    firsts = {(each.response_id, each.kind) for each in references if not each.number}
    for each in references:
        if each.kind != "fc" and (each.response_id, each.kind) not in firsts:
            raise each.not_found()


def item_id(kind: str, response_id: str, number: int) -> str:
    return f"{kind}_{response_id.removeprefix(ID_PREFIX)}_{number}"


def read_items(body: JsonObject) -> list[Json | Reference]:
    """Each item as a chat message, or as the part of one that it holds."""
    if isinstance(given := body.fields.get("input", []), str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise body.wrong("input", "must be a string or a list.")
    return list(map(_read_item, body.children("input")))


def _read_item(item: JsonObject) -> Json | Reference:
    is_bare_id = item.fields.keys() == {"id"}
    match item.one_of("type", _KINDS, "item_reference" if is_bare_id else "message"):
        case "message":
            role = item.one_of("role", ("user", "assistant", "system", "developer"))
            if "content" not in item.fields and role != "assistant":
                raise item.wrong("content", "is required.")
            return {"role": role, "content": item.text("content")}
        case "reasoning":
            text = item.text("content") or reasoning_in(item.get("encrypted_content", str)) or item.text("summary")
            return {"role": "assistant", "reasoning": text}
        case "function_call":
            return _call(item, item.get("arguments", str) or "{}")
        case "custom_tool_call":
            return _call(item, custom_arguments(item.need("input", str)))
        case "item_reference":
            if not (found := _ITEM_ID.fullmatch(item.need("id", str))):
                raise _no_such_item(item.place_of("id"))
            return Reference(ID_PREFIX + found[2], found[1], int(found[3]), item.place_of("id"))
    return {"role": "tool", "tool_call_id": item.need("call_id", str), "content": item.text("output")}


def _call(item: JsonObject, arguments: str) -> Json:
    function = {"name": function_name(item.need("name", str), item.get("namespace", str)), "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": item.need("call_id", str), "function": function}]}


def _no_such_item(param: str) -> HttpError:
    message = f"`{param}` names no item of a stored response. Send the item itself."
    return HttpError(404, "item_not_found", message, param)


def joined(parts: Iterable[Json]) -> list[Json]:
    """Reasoning, text and calls that follow one another are one turn of the assistant."""
    messages: list[Json] = []
    for part in parts:
        last = messages[-1] if messages else {}
        if part["role"] != "assistant" or last.get("role") != "assistant" or _begins_a_turn(part, last):
            messages.append(last := {"role": part["role"]})
        for key in part.keys() - {"role"}:
            last[key] = last[key] + part[key] if key in last else part[key]
    return [dict(sorted(each.items())) for each in messages if each["role"] != "assistant" or _says_something(each)]


def _begins_a_turn(part: Json, last: Json) -> bool:
    return bool(last.get("content") and (part.get("content") or part.get("reasoning")) and "tool_calls" not in last)


def _says_something(message: Json) -> bool:
    return any(message.get(key) for key in ("content", "reasoning", "tool_calls"))
