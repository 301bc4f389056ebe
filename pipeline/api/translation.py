"""What the HTTP APIs share. Each is a translation onto one request and its events."""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ...schemas.errors import RequestError
from ...schemas.events import Event
from ...schemas.request import parse_request
from .openai.encoder import ResponseEncoder, StreamEncoder, data_line
from .openai.errors import HttpError
from .openai.parser import Call, call_of

_TOKEN_PREFIX = "headrace1."


class Encoder(Protocol):
    kept_bytes: int
    """The size of the logprobs that the end of the response will hold."""

    def start(self) -> bytes:
        """What a stream begins with, before any event."""

    def take(self, choice: int, event: Event) -> bytes:
        """The part of a stream that an event makes. It gets no `Error`."""

    def fail(self, error: HttpError) -> bytes:
        """The end of a stream that failed."""

    def finish(self) -> bytes:
        """The end of a stream, or the whole response if it is not streamed."""


@dataclass(frozen=True)
class Translation:
    call: Call
    encoder: Callable[[str], Encoder]
    """It takes the model's name, which a gateway that started first knows only once the request is accepted."""
    reword: Callable[[HttpError], HttpError] = lambda error: error
    """Puts an error into the API's own names and shape."""
    repeated: object = None
    """The request's fields that the encoder keeps parsed, because the response repeats them."""


def as_completion(call: Call, created: int) -> Translation:
    kind = StreamEncoder if call.stream else ResponseEncoder
    return Translation(call, lambda model: kind(call, model, created))


def chat_call(fields: dict[str, Any], headers: Mapping[str, str], id_prefix: str) -> Call:
    """The call for a translated body. It is checked here, because a reply may repeat its fields before admission."""
    call = call_of("chat", fields, {name: value for name, value in headers.items() if name != "last-event-id"})
    try:
        parse_request(call.request_body(0))
    except RequestError as error:
        raise HttpError.of(error.take_failure()) from None
    return replace(call, id=id_prefix + call.id.partition("-")[2])


def renamed(error: HttpError, names: Mapping[str, str]) -> tuple[str, str | None]:
    """The error's message and param, with a chat request's fields renamed. `names` maps patterns to replacements."""

    def rename(param: str) -> str:
        pattern = next((pattern for pattern in names if re.match(pattern, param)), None)
        return re.sub(pattern, names[pattern], param, count=1) if pattern else param

    return re.sub(r"`([^`]+)`", lambda quoted: f"`{rename(quoted[1])}`", str(error)), error.param and rename(
        error.param
    )


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_line({"type": kind, **fields}))


def reasoning_token(text: str) -> str:
    """Reasoning as the opaque text that clients send back in its place. It is encoded, and not encrypted."""
    return _TOKEN_PREFIX + base64.urlsafe_b64encode(text.encode()).decode()


def reasoning_in(token: str | None) -> str:
    """Empty for a token that another server made."""
    if token and token.startswith(_TOKEN_PREFIX):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(token.removeprefix(_TOKEN_PREFIX)).decode()
    return ""
