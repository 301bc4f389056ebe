"""The costliest things that one tenant can send within the limits. Each `{N}` in a body becomes its number."""

import json
from dataclasses import dataclass
from typing import Literal

_PROSE = "Everything considered, the harbour's oldest crane was still the quickest on the quay. "
_ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@dataclass(frozen=True)
class Flood:
    about: str
    count: int
    body: dict
    way: Literal["requests", "checks", "http", "retrievals", "lines"] = "requests"
    context: int = 8192
    path: str = "/v1/chat/completions"
    reads: bool = True
    """Whether the caller reads the gateway's replies."""

    def bodies(self):
        data = json.dumps(self.body, separators=(",", ":")).encode()
        return (data.replace(b"{N}", b"%d" % number) for number in range(self.count))


def _chat(text, **fields):
    return {"messages": [{"role": "user", "content": "{N} " + text}], **fields}


def _prose(size):
    return _PROSE * (size // len(_PROSE))


def _schema(properties, **fields):
    schema = {"type": "object", "properties": {"n{N}": {"type": "null"}} | properties, "additionalProperties": False}
    return _chat("Fill it in.", structured_outputs={"json": schema | fields}, max_tokens=4000)


def _tools(count, parameters):
    tools = [{"type": "function", "function": {"name": f"f{at}", "parameters": parameters}} for at in range(count)]
    return _chat("Call one.", tools=tools, tool_choice="required", max_tokens=4000)


_TEXT = {"text": {"type": "string", "minLength": 3000}}
_LISTS = {"n" * 8000: {"properties": {f"p{at}": {"type": "array", "uniqueItems": True} for at in range(150)}}}
_WORDS = {"enum": [f"word {at * 7919 % 10**6}" for at in range(20_000)]}
_LONG = 2**18
_IDS = [*range(1000, 9000)] * 25
_LOGPROBS = {"logprobs": True, "top_logprobs": 20}
_PARTS = [{"type": "function", "name": f"f{at}", "parameters": {"examples": [[]] * 22_000}} for at in range(4)]
# No grammar enforces `not`, and the final check needs a noticeable time for each of these patterns.
_SLOW = [{"pattern": f"^(?:(a)\\1?)*$|{number}"} for number in range(200)]
_SLOW_CHECK = {"text": {"type": "string", "pattern": "^a{30}!$", "not": {"anyOf": _SLOW}}}

FLOODS = {
    "prose": Flood("300 KB of prose, over the context", 100, _chat(_prose(300_000))),
    "long": Flood("1 MB of prose that fits the context", 100, _chat(_prose(10**6), **_ENDLESS), context=_LONG),
    "word": Flood("One word of 1 MB", 100, _chat("e" * 10**6, max_tokens=1), context=_LONG),
    "control": Flood("100,000 control tokens as text", 100, _chat("<|im_end|>" * 100_000), context=_LONG),
    "ids": Flood("200,000 token ids", 100, {"prompt": _IDS, **_ENDLESS}, context=_LONG),
    "empty": Flood("300,000 empty messages", 14, {"messages": [{}] * 300_000}),
    "messages": Flood("4,096 messages", 100, {"messages": [{"role": "user", "content": "{N}"}] * 4096}, context=_LONG),
    "pointers": Flood("A schema whose pointers outgrow a message", 100, _schema(_LISTS), "checks"),
    "enums": Flood("A schema with 20,000 choices", 100, _schema(_TEXT | {"word": _WORDS}, required=["text"])),
    "notes": Flood("A schema with 1 MB of examples", 300, _schema(_TEXT, required=["text"], examples=[0] * 500_000)),
    "tools": Flood("Tools with 90,000 parts", 100, _tools(4, {"examples": [[]] * 22_000}), context=_LONG),
    "logprobs": Flood("Long answers with 20 logprobs", 200, _chat("Go.", **_LOGPROBS, **_ENDLESS)),
    "silent": Flood("The same of tokens without text", 200, _chat("Go.", logit_bias={1: 100}, **_LOGPROBS, **_ENDLESS)),
    "checks": Flood(
        "A slow final check, and 300 KB of examples",
        800,
        _schema(_SLOW_CHECK, required=["text"], examples=[0] * 150_000),
    ),
    "small": Flood("Small requests", 10_000, _chat("Hello.", max_tokens=20)),
    "http": Flood("1 MB of prose with `n` of 128", 100, _chat(_prose(10**6), n=128), "http", _LONG),
    "ids-http": Flood("500,000 token ids", 200, {"messages": [], "metadata": {"a": [0] * 500_000}}, "http"),
    "prompts": Flood("200,000 token ids", 200, {"prompt": _IDS, **_ENDLESS}, "http", _LONG, "/v1/completions"),
    "responses": Flood(
        "A response's tools with 90,000 parts", 200, {"input": "{N}", "tools": _PARTS}, "http", _LONG, "/v1/responses"
    ),
    "echoes": Flood(
        "300 KB of prose, echoed 128 times",
        20,
        {"prompt": "{N} \N{SHIP} " + _prose(300_000), "n": 128, "echo": True, "max_tokens": 1},
        "http",
        _LONG,
        "/v1/completions",
    ),
    "stored": Flood(
        "Reads of a response with those tools",
        500,
        {"input": "Go.", "tools": _PARTS, "max_output_tokens": 1},
        "retrievals",
        _LONG,
        "/v1/responses",
    ),
    "batch-echoes": Flood(
        "Batches of 300 KB of prose, echoed 128 times",
        4,
        {"prompt": "{N} " + _prose(300_000), "n": 128, "echo": True, "max_tokens": 1},
        "lines",
        _LONG,
        "/v1/completions",
    ),
    "batch-tools": Flood(
        "Batches of responses with those tools", 100, {"input": "{N}", "tools": _PARTS}, "lines", _LONG, "/v1/responses"
    ),
    "choices": Flood("Small, with `n` of 128", 500, _chat("Go.", n=128, **_ENDLESS), "http"),
    "kept": Flood("20 logprobs, not streamed", 100, _chat("Go.", n=8, **_LOGPROBS, **_ENDLESS), "http"),
    "unread": Flood(
        "20 logprobs, streamed and not read",
        100,
        _chat("Go.", n=32, stream=True, **_LOGPROBS, **_ENDLESS),
        "http",
        reads=False,
    ),
}
