"""Encodes a request's events as the Responses API's stream, or as its response object.

Invariant: the stream is a function of the stored response and the stored events, with no clock and no random id. So
every gateway gives each event the same sequence number.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ....schemas.events import Accepted, Content, Done, Event, Reasoning, ToolCallDelta, Usage
from ....schemas.objects import StoredResponse
from ..json_text import EncodedList, to_json
from ..openai.errors import HttpError
from ..translation import named_event, reasoning_token
from .errors import response_error
from .items import item_id
from .tools import custom_input, flattened

Json = dict[str, Any]
Sent = Iterator[tuple[str, Json]]

_STATUS_OF = {"length": "incomplete", "cancelled": "cancelled"}
_FIXED = {
    "object": "response",
    "truncation": "disabled",
    "service_tier": "default",
    **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
}
_EVENTS_THAT_REPEAT_A_TEXT = 4
_LISTS_OF = {"message": ["content"], "reasoning": ["content", "summary"]}
_NOT_ENDED = dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))


@dataclass
class _Item:
    head: Json
    index: int
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: EncodedList = field(default_factory=EncodedList)

    @property
    def kind(self) -> str:
        return str(self.head["type"])

    def event(self, name: str, /, **fields: Any) -> tuple[str, Json]:
        return name, {"item_id": self.head["id"], "output_index": self.index, **fields}


class ResponsesEncoder:
    def __init__(self, response: StoredResponse, *, streams: bool, replays_after: int | None = None) -> None:
        """With `replays_after`, the response outlives this stream, and the caller has the events up to that number."""
        self._response, self._streams, self._replays_after = response, streams, replays_after
        self._tools = dict(flattened(response.settings["tools"]))
        self._summarises = bool(response.settings["reasoning"]["summary"])
        self._items: list[_Item] = []
        self._calls: dict[int, _Item] = {}
        self._status = "queued" if response.settings["background"] else "in_progress"
        self._ending: Json = _NOT_ENDED
        self._next_number = self.kept_bytes = 0

    def start(self) -> bytes:
        names = ["created", "queued"] if self._status == "queued" else ["created"]
        return self._numbered((name, {"response": self.describe()}) for name in names)

    def take(self, choice: int, event: Event) -> bytes:
        return self._numbered(self._events(event))

    def fail(self, error: HttpError) -> bytes:
        if self._replays_after is not None and error.stage == "gateway":
            # The response goes on, so this takes no number of its own: a caller resumes after the last that it saw.
            number = max(self._next_number - 1, self._replays_after)
            fields = {"code": error.code, "message": str(error), "param": error.param}
            return named_event("error", sequence_number=number, **fields, **error.body)
        for item in self._items:
            item.status = "incomplete" if item.status == "in_progress" else item.status
        self._status, self._ending = "failed", _NOT_ENDED | {"error": response_error(error)}
        return self._numbered(iter([("failed", {"response": self.describe()})]))

    def finish(self) -> bytes:
        return b"" if self._streams else to_json(self.describe())

    def describe(self) -> Json:
        """The response so far, for `to_json`."""
        response, output = self._response, list(map(self._describe_item, self._items))
        head = {"id": response.id, "created_at": response.created_at, "status": self._status, "output": output}
        return head | _FIXED | self._ending | response.settings

    def _numbered(self, events: Sent) -> bytes:
        data = b""
        for name, fields in events:
            number, self._next_number = self._next_number, self._next_number + 1
            if self._streams and (self._replays_after is None or number > self._replays_after):
                data += named_event(f"response.{name}", sequence_number=number, **fields)
        return data

    def _events(self, event: Event) -> Sent:
        match event:
            case Accepted():
                self._status = "in_progress"
                yield "in_progress", {"response": self.describe()}
            case Reasoning():
                yield from self._continue("reasoning")
                (item := self._items[-1]).pieces.append(event.text)
                if self._summarises:
                    yield item.event("reasoning_summary_text.delta", summary_index=0, delta=event.text)
                else:
                    yield item.event("reasoning_text.delta", content_index=0, delta=event.text)
            case Content():
                yield from self._continue("message")
                (item := self._items[-1]).pieces.append(event.text)
                logprobs = [each.model_dump() for each in event.logprobs or ()]
                self.kept_bytes += item.logprobs.extend(logprobs) * (_EVENTS_THAT_REPEAT_A_TEXT if self._streams else 1)
                yield item.event("output_text.delta", content_index=0, delta=event.text, logprobs=logprobs)
            case ToolCallDelta():
                if event.name is not None:
                    yield from self._open_call(event.index, event.name, event.call_id)
                (item := self._calls[event.index]).pieces.append(event.arguments)
                if event.arguments and item.kind == "function_call":
                    yield item.event("function_call_arguments.delta", delta=event.arguments)
            case Done():
                yield from self._end(event)

    def _continue(self, kind: str) -> Sent:
        if self._items and self._items[-1].kind == kind:
            return
        number = sum(item.kind == kind for item in self._items)
        yield from self._open({"type": kind, "id": item_id("msg" if kind == "message" else "rs", self._id, number)})
        item = self._items[-1]
        if kind == "message":
            yield item.event("content_part.added", content_index=0, part=_output_text(item))
        elif self._summarises:
            yield item.event("reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""})

    def _open_call(self, index: int, name: str, call_id: str | None) -> Sent:
        tool = self._tools.get(name, {"type": "function", "name": name, "namespace": None})
        kind = "custom_tool_call" if tool["type"] == "custom" else "function_call"
        head = {"type": kind, "id": item_id("fc", self._id, index), "call_id": call_id, "name": tool["name"]}
        yield from self._open(head | ({"namespace": tool["namespace"]} if tool["namespace"] else {}))
        self._calls[index] = self._items[-1]

    def _open(self, head: Json) -> Sent:
        # Clients run a call as soon as its item is done. So calls stay open until the final check has passed.
        if self._items and "call_id" not in self._items[-1].head:
            yield from self._close(self._items[-1], "completed")
        self._items.append(item := _Item(head, len(self._items)))
        empty = {name: list[Json]() for name in _LISTS_OF.get(item.kind, ())}
        yield "output_item.added", {"output_index": item.index, "item": self._describe_item(item) | empty}

    def _close(self, item: _Item, status: str) -> Sent:
        item.status, text = status, "".join(item.pieces)
        whole = self._describe_item(item)
        match item.kind:
            case "message":
                (part,) = whole["content"]
                yield item.event("output_text.done", content_index=0, text=text, logprobs=part["logprobs"])
                yield item.event("content_part.done", content_index=0, part=part)
            case "reasoning" if self._summarises:
                yield item.event("reasoning_summary_text.done", summary_index=0, text=text)
                yield item.event("reasoning_summary_part.done", summary_index=0, part=whole["summary"][0])
            case "reasoning":
                yield item.event("reasoning_text.done", content_index=0, text=text)
            case "function_call":
                yield item.event("function_call_arguments.done", name=whole["name"], arguments=text)
            case _:
                yield item.event("custom_tool_call_input.delta", delta=whole["input"])
                yield item.event("custom_tool_call_input.done", input=whole["input"])
        yield "output_item.done", {"output_index": item.index, "item": whole}

    def _end(self, done: Done) -> Sent:
        status = _STATUS_OF.get(done.finish_reason, "completed")
        if status == "completed" and all(item.kind == "reasoning" for item in self._items):
            yield from self._continue("message")
        for item in self._items:
            if item.status == "in_progress":
                yield from self._close(item, "completed" if status == "completed" else "incomplete")
        seconds = int(done.timings.total_ms / 1000) if done.timings else 0
        self._status = status
        self._ending = _NOT_ENDED | {
            "completed_at": self._response.created_at + seconds if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": describe_usage(done.usage),
            **done.model_dump(include={"timings", "shortened", "confidence"}, exclude_none=True),
        }
        yield "completed" if status == "completed" else "incomplete", {"response": self.describe()}

    def _describe_item(self, item: _Item) -> Json:
        text, head = "".join(item.pieces), item.head | {"status": item.status}
        match item.kind:
            case "message":
                return head | {"role": "assistant", "content": [_output_text(item)]}
            case "function_call":
                return head | {"arguments": text}
            case "custom_tool_call":
                return head | {"input": custom_input(text)}
        if self._response.encodes_reasoning and text:
            head["encrypted_content"] = reasoning_token(text)
        if self._summarises:
            return head | {"summary": [{"type": "summary_text", "text": text}], "content": []}
        return head | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    @property
    def _id(self) -> str:
        return self._response.id


def _output_text(item: _Item) -> Json:
    return {"type": "output_text", "text": "".join(item.pieces), "annotations": [], "logprobs": item.logprobs}


def describe_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
