"""Encodes a request's events as Anthropic's stream of content blocks, or as its single message."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ....schemas.events import Accepted, Content, Done, Event, Reasoning, ToolCallDelta
from ..json_text import to_json
from ..openai.errors import HttpError
from ..openai.parser import Call
from ..translation import named_event, reasoning_token

Json = dict[str, Any]

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    empty: Json
    pieces: list[str] = field(default_factory=list)


class MessageEncoder:
    kept_bytes = 0

    def __init__(self, call: Call, model: str, max_tokens: int, stops: Sequence[str], hides_thinking: bool) -> None:
        self._streams, self._max_tokens, self._stops = call.stream, max_tokens, stops
        self._hides_thinking = hides_thinking
        self._head = {"id": call.id, "type": "message", "role": "assistant", "model": model}
        self._blocks: list[_Block] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._figures: Json = {}

    def start(self) -> bytes:
        return b""

    def take(self, choice: int, event: Event) -> bytes:
        data = self._encode(event)
        return data if self._streams else b""

    def fail(self, error: HttpError) -> bytes:
        return named_event("error", error=error.body["error"])

    def finish(self) -> bytes:
        if self._streams:
            return named_event("message_stop")
        return to_json(self._head | {"content": list(map(self._whole, self._blocks))} | self._ending | self._figures)

    def _encode(self, event: Event) -> bytes:
        match event:
            case Accepted():
                usage = {"input_tokens": event.prompt_tokens, "output_tokens": 0}
                return named_event("message_start", message=self._head | self._ending | {"content": [], "usage": usage})
            case Reasoning():
                return self._add({"type": "thinking", "thinking": "", "signature": ""}, event.text)
            case Content():
                return self._add({"type": "text", "text": ""}, event.text)
            case ToolCallDelta(name=None):
                return self._add(self._blocks[-1].empty, event.arguments)
            case ToolCallDelta():
                empty: Json = {"type": "tool_use", "id": event.call_id, "name": event.name, "input": {}}
                return self._add(empty, event.arguments)
            case Done():
                return self._end(event)
        return b""

    def _add(self, empty: Json, text: str) -> bytes:
        data = b""
        if not self._blocks or self._blocks[-1].empty != empty:
            data = self._close() + named_event("content_block_start", index=len(self._blocks), content_block=empty)
            self._blocks.append(_Block(empty))
        self._blocks[-1].pieces.append(text)
        if not text or (self._hides_thinking and empty["type"] == "thinking"):
            return data
        kind, key = _DELTAS[empty["type"]]
        return data + self._delta({"type": kind, key: text})

    def _delta(self, delta: Json) -> bytes:
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _close(self) -> bytes:
        if not self._blocks:
            return b""
        data, last = b"", self._blocks[-1]
        if last.empty["type"] == "thinking":
            data = self._delta({"type": "signature_delta", "signature": self._whole(last)["signature"]})
        return data + named_event("content_block_stop", index=len(self._blocks) - 1)

    def _end(self, done: Done) -> bytes:
        data = b"" if self._blocks else self._add({"type": "text", "text": ""}, "")
        usage, stop = done.usage, done.stop_reason if done.stop_reason in self._stops else None
        reasons = {
            "stop": "stop_sequence" if stop else "end_turn",
            "tool_calls": "tool_use",
            "length": "max_tokens" if usage.completion_tokens >= self._max_tokens else "model_context_window_exceeded",
        }
        self._ending = {"stop_reason": reasons.get(done.finish_reason), "stop_sequence": stop}
        counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
        self._figures = {"usage": counts} | done.model_dump(
            include={"timings", "shortened", "confidence"}, exclude_none=True
        )
        return data + self._close() + named_event("message_delta", delta=self._ending, **self._figures)

    def _whole(self, block: _Block) -> Json:
        text = "".join(block.pieces)
        match block.empty["type"]:
            case "thinking":
                shown, hidden = ("", text) if self._hides_thinking else (text, "")
                return block.empty | {"thinking": shown, "signature": reasoning_token(hidden)}
            case "tool_use":
                try:
                    return block.empty | {"input": json.loads(text)}
                except (ValueError, RecursionError):
                    return block.empty  # The call was cut off, and `stop_reason` says so.
        return block.empty | {"text": text}
