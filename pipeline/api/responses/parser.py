"""Translates the body of a Responses call into a chat request, and into the record that is stored of it.

It takes two steps, because the body may refer to stored responses, which the caller fetches in between.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from ....schemas.fields import EXTENSIONS, RESPONSES, screen
from ....schemas.limits import check_counts
from ....schemas.objects import StoredResponse
from ....schemas.request import Effort
from ..json_object import JsonObject
from ..openai.parser import Call
from ..translation import Translation, chat_call
from .encoder import ResponsesEncoder
from .errors import reword
from .items import ID_PREFIX, Reference, check_references, joined, read_items
from .tools import as_functions, read_choice, read_tools

Json = dict[str, Any]

_REASONING_KEYS = ("effort", "summary", "generate_summary", "context", "mode", "experimental")
_SAMPLING_REPEATED = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class ResponsesRequest:
    """The constructor and `translate` raise `RequestError` or `HttpError`."""

    def __init__(self, fields: Json) -> None:
        check_counts(fields)
        self._body = body = JsonObject(screen(fields, RESPONSES))
        self.previous_id = body.get("previous_response_id", str)
        self.background, self.store = bool(body.get("background", bool)), body.get("store", bool) is not False
        if self.background and not self.store:
            raise body.wrong("background", "needs `store: true`.")
        self._items = read_items(body)
        check_counts({"messages": self._items})
        self.references = [each for each in self._items if isinstance(each, Reference)]
        check_references(self.references)

    def translate(
        self,
        headers: Mapping[str, str],
        model: str,
        now: int,
        earlier: Sequence[Json] = (),
        referenced: Mapping[Reference, Json] = {},
    ) -> tuple[Call, StoredResponse]:
        """`earlier` is the conversation up to the end of the previous response."""
        body = self._body
        new = joined(referenced[each] if isinstance(each, Reference) else each for each in self._items)
        instructions, messages = body.get("instructions", str), [*earlier, *new]
        if not (messages or instructions):
            raise body.wrong("input", "is required.")
        tools, (choice, chat_choice) = read_tools(body), read_choice(body)
        text, reasoning = _text(body), _reasoning(body)
        include = body.get("include", list) or []
        top_logprobs = body.get("top_logprobs", int) or 0
        request = {
            name: body.fields.get(name) for name in ("model", "stream", "stop", "parallel_tool_calls", *EXTENSIONS)
        } | {
            "messages": [{"role": "system", "content": instructions}, *messages] if instructions else messages,
            "tools": as_functions(tools) or None,
            "tool_choice": chat_choice,
            "max_tokens": body.get("max_output_tokens", int),
            "fit_max_tokens": True,
            "response_format": _response_format(text["format"]),
            "reasoning_effort": reasoning["effort"],
            "logprobs": top_logprobs > 0 or "message.output_text.logprobs" in include,
            "top_logprobs": top_logprobs,
            "metadata": body.labels("metadata") or None,
        }
        call = chat_call(request, headers, ID_PREFIX)
        settings = {
            **{name: body.fields.get(name) for name in (*_SAMPLING_REPEATED, "max_output_tokens")},
            "model": model,
            "previous_response_id": self.previous_id,
            "instructions": instructions,
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": body.fields.get("parallel_tool_calls", True),
            "text": text,
            "reasoning": reasoning,
            "top_logprobs": top_logprobs,
            "store": self.store,
            "background": self.background,
            "metadata": request["metadata"] or {},
        }
        return call, StoredResponse(
            id=call.id,
            request_sha256=hashlib.sha256(call.request_body(0)).hexdigest(),
            created_at=now,
            settings=settings,
            messages=messages,
            encodes_reasoning="reasoning.encrypted_content" in include,
            logprobs=call.logprobs,
        )


def as_response(call: Call, response: StoredResponse) -> Translation:
    response = response.model_copy(update={"messages": []})  # An open call need not hold the conversation twice.
    return Translation(call, lambda _: ResponsesEncoder(response, streams=call.stream), reword, response.settings)


def as_replay(response: StoredResponse, starting_after: int | None) -> Translation:
    """The stream of a response whose request is stored already."""
    call = replace(
        chat_call({"messages": [{"role": "user"}], "stream": True}, {}, ID_PREFIX),
        id=response.id,
        is_stored=True,
        logprobs=response.logprobs,
        constrained=bool(response.settings["tools"]) or response.settings["text"]["format"]["type"] != "text",
        seen=None if starting_after is None else (starting_after,),
    )
    response = response.model_copy(update={"messages": []})
    after = -1 if starting_after is None else starting_after
    encoder = ResponsesEncoder(response, streams=True, replays_after=after)
    return Translation(call, lambda _: encoder, reword, response.settings)


def _text(body: JsonObject) -> Json:
    text = body.child("text", ("format", "verbosity"))
    format = text.child("format", ("type", "name", "description", "schema", "strict"))
    kind = format.one_of("type", ("text", "json_object", "json_schema"), None if format.fields else "text")
    if kind != "json_schema":
        return {"format": {"type": kind}}
    labels = {"description": format.get("description", str), "strict": format.get("strict", bool)}
    name = format.get("name", str) or "answer"
    return {"format": {"type": kind, "name": name, "schema": format.need("schema", dict), **labels}}


def _response_format(format: Json) -> Json | None:
    if format["type"] == "json_schema":
        return {"type": "json_schema", "json_schema": {"schema": format["schema"]}}
    return format if format["type"] == "json_object" else None


def _reasoning(body: JsonObject) -> Json:
    reasoning = body.child("reasoning", _REASONING_KEYS)
    summary = reasoning.fields.get("summary") or reasoning.fields.get("generate_summary") or "none"
    return {
        "effort": reasoning.one_of("effort", get_args(Effort)) if "effort" in reasoning.fields else None,
        "summary": None if summary == "none" else summary if summary in ("concise", "detailed") else "auto",
    }
