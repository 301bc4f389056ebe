"""Encodes a call's events as OpenAI's stream of chunks, or as its single response."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from ....schemas.events import Accepted, Content, Done, Event, Logprob, Reasoning, ToolCallDelta, Usage
from ..json_text import EncodedList, to_json, to_json_line
from .errors import HttpError
from .parser import Call

END_OF_STREAM = b"data: [DONE]\n\n"


def data_line(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json_line(value)


class _Encoder:
    def __init__(self, call: Call) -> None:
        self._call, self._chat = call, call.endpoint == "chat"
        self._text_offsets = [0 for _ in call.choices]
        self._endings: dict[int, Done] = {}
        self.kept_bytes = 0

    def start(self) -> bytes:
        return b""

    def fail(self, error: HttpError) -> bytes:
        return data_line(error.body) + END_OF_STREAM

    def _logprobs(self, choice: int, entries: Sequence[Logprob]) -> dict[str, list[Any]]:
        """Pass a choice's entries in order."""
        if self._chat:
            return _chat_logprobs(entries)
        offset = self._text_offsets[choice]
        self._text_offsets[choice] += sum(map(_characters, entries))
        return _legacy_logprobs(entries, offset)


class StreamEncoder(_Encoder):
    """Server-sent events. For speed, a plain text delta is put between a precomputed prefix and suffix."""

    def __init__(self, call: Call, model: str, created: int) -> None:
        super().__init__(call)
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        self._head = {"id": call.id, "object": kind, "created": created, "model": model}
        marker = quoted("\0").encode()
        templates = (self._line(choice, {"content": "\0"}) for choice in call.choices)
        self._around_text = [template.rpartition(marker)[::2] for template in templates]
        self._has_output = [False for _ in call.choices]
        self._counts = list(call.seen or (0 for _ in call.choices))

    def take(self, choice: int, event: Event) -> bytes:
        """Pass every event, from the first. One that the caller has seen, or that has no chunk, returns no bytes."""
        data = self._encode(choice, event)
        if not self._call.keyed:
            return data
        if event.seq < self._counts[choice]:
            return b""
        self._counts[choice] = event.seq + 1
        return data and b"id: %b\n%b" % (".".join(map(str, self._counts)).encode(), data)

    def finish(self) -> bytes:
        if not self._call.include_usage:
            return END_OF_STREAM
        return data_line(self._head | {"choices": []} | _figures(self._call, self._endings)) + END_OF_STREAM

    def _encode(self, choice: int, event: Event) -> bytes:
        if type(event) is Content:
            self._has_output[choice] = True
            if event.logprobs:
                return self._line(choice, {"content": event.text}, logprobs=self._logprobs(choice, event.logprobs))
            before, after = self._around_text[choice]
            return before + quoted(event.text).encode() + after
        match event:
            case Reasoning():
                return self._line(choice, _reasoning(event.text))
            case ToolCallDelta():
                self._has_output[choice] = True
                return self._line(choice, {"tool_calls": [{"index": event.index, **_tool_call(event)}]})
            case Accepted() if self._chat:
                return self._line(choice, {"role": "assistant"})
            case Accepted() if self._call.echoes:
                return self._line(choice, {"content": self._call.echoed(choice)})
            case Done():
                self._endings[choice] = event
                delta = {} if self._has_output[choice] else {"content": ""}
                return self._line(choice, delta, done=event)
        return b""

    def _line(self, choice: int, delta: dict[str, Any], *, logprobs: Any = None, done: Done | None = None) -> bytes:
        output = {"delta": delta} if self._chat else _as_text(delta)
        fields = {"index": choice, **output, "logprobs": logprobs, **_ending(done)}
        return data_line(self._head | {"choices": [fields]} | _timings(done))


@dataclass
class _Choice:
    logprobs: dict[str, EncodedList]
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: dict[int, list[ToolCallDelta]] = field(default_factory=dict)

    def message(self) -> dict[str, Any]:
        content = "".join(self.content)
        message = {"content": content if content or not self.tool_calls else None}
        calls = [
            _tool_call(pieces[0].model_copy(update={"arguments": "".join(piece.arguments for piece in pieces)}))
            for pieces in self.tool_calls.values()
        ]
        return message | _reasoning("".join(self.reasoning) or None) | ({"tool_calls": calls} if calls else {})


class ResponseEncoder(_Encoder):
    def __init__(self, call: Call, model: str, created: int) -> None:
        super().__init__(call)
        kind = "chat.completion" if self._chat else "text_completion"
        self._head = {"id": call.id, "object": kind, "created": created, "model": model}
        self._choices = [_Choice({name: EncodedList() for name in self._logprobs(0, ())}) for _ in call.choices]

    def take(self, choice: int, event: Event) -> bytes:
        """Collect the event. This returns no bytes: `finish` returns the whole response."""
        kept = self._choices[choice]
        match event:
            case Content():
                kept.content.append(event.text)
                if event.logprobs:
                    columns = self._logprobs(choice, event.logprobs).items()
                    self.kept_bytes += sum(kept.logprobs[name].extend(values) for name, values in columns)
            case Reasoning():
                kept.reasoning.append(event.text)
            case ToolCallDelta():
                kept.tool_calls.setdefault(event.index, []).append(event)
            case Done():
                self._endings[choice] = event
        return b""

    def finish(self) -> bytes:
        choices = [self._describe(index, choice) for index, choice in enumerate(self._choices)]
        return to_json(self._head | {"choices": choices} | _figures(self._call, self._endings))

    def _describe(self, index: int, choice: _Choice) -> dict[str, Any]:
        output: dict[str, Any]
        output = {"message": {"role": "assistant"} | choice.message()} if self._chat else _as_text(choice.message())
        if self._call.echoes:
            output["text"] = self._call.echoed(index, output["text"] or "")
        logprobs = choice.logprobs if self._call.logprobs else None
        return {"index": index, **output, "logprobs": logprobs, **_ending(self._endings[index])}


def _ending(done: Done | None) -> dict[str, Any]:
    """The fields of a choice that say how it ended."""
    if done is None:
        return {"finish_reason": None}
    return done.model_dump(include={"finish_reason", "stop_reason", "shortened", "confidence"}, exclude_none=True)


def _timings(done: Done | None) -> dict[str, Any]:
    return {"timings": done.timings.model_dump()} if done and done.timings else {}


def _figures(call: Call, endings: dict[int, Done]) -> dict[str, Any]:
    """The usage of all choices, and the timings of the one that took longest."""
    slowest = max(endings.values(), key=lambda done: done.timings.total_ms if done.timings else 0)
    return {"usage": _usage(call, {choice: done.usage for choice, done in endings.items()})} | _timings(slowest)


def _reasoning(text: str | None) -> dict[str, Any]:
    """vLLM's clients read the first name, and SGLang's and DeepSeek's the second."""
    return {"reasoning": text, "reasoning_content": text}


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    return {"text": ""} | {"text" if name == "content" else name: value for name, value in message.items()}


def _tool_call(piece: ToolCallDelta) -> dict[str, Any]:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    return {"id": piece.call_id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}


def _chat_logprobs(entries: Iterable[Logprob]) -> dict[str, Any]:
    return {"content": [entry.model_dump() for entry in entries]}


def _legacy_logprobs(entries: Sequence[Logprob], offset: int) -> dict[str, Any]:
    offsets = []
    for entry in entries:
        offsets.append(offset)
        offset += _characters(entry)
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [{each.token: each.logprob for each in (*entry.top_logprobs, entry)} for entry in entries],
        "text_offset": offsets,
    }


def _characters(entry: Logprob) -> int:
    """How many characters begin in the token. The last may continue in the next token."""
    return sum(byte & 0xC0 != 0x80 for byte in entry.bytes)


def _usage(call: Call, usages: dict[int, Usage]) -> dict[str, Any]:
    """Like OpenAI, count a prompt once however many choices it has."""
    prompts = [usages[choice] for choice in call.choices[:: call.n]]
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(usage.completion_tokens for usage in usages.values())
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages.values())},
    }
