"""Parses an OpenAI call into one request a choice. It checks the HTTP-only fields; admission checks the rest."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ....schemas.aliases import CONSTRAINT_ALIASES, respell
from ....schemas.errors import RequestError
from ....schemas.request import load_body
from ..json_text import Encoded, to_json
from .errors import HttpError, bad_request, unknown_model

Endpoint = Literal["chat", "text"]

MAX_CHOICES = 128
_LEGACY_MAX_TOKENS = 16
_MAX_TOP_LOGPROBS = 20
_MAX_KEY_CHARS = 255
_RANK = re.compile(r"[0-9]{1,9}")
_EVENT_ID = re.compile(r"[0-9]{1,10}(\.[0-9]{1,10})*")


@dataclass(frozen=True)
class Call:
    """One HTTP call or batch line. It keeps its fields as JSON, because parsed they can be many times as large."""

    endpoint: Endpoint
    id: str
    stream: bool
    include_usage: bool
    logprobs: bool
    constrained: bool
    n: int
    """Choices for each prompt."""
    keyed: bool
    """Whether the call has an Idempotency-Key, which lets its requests outlive the connection."""
    seen: tuple[int, ...] | None
    """From Last-Event-ID: how many events of each choice the caller has."""
    prompts: tuple[bytes | None, ...]
    """Only /v1/completions gives them. Any other call has a single None."""
    seeds: tuple[bytes | None, ...]
    """One for each of a prompt's choices."""
    shared_json: bytes
    echoes: bool = False
    """Whether each choice's text begins with its prompt."""
    is_stored: bool = False
    """Whether its request is on the broker already. Such a call only reads it, and never cancels it."""

    @property
    def choices(self) -> range:
        return range(len(self.prompts) * self.n)

    @property
    def bytes_held(self) -> int:
        """Its own fields, and each body that `request_body` makes anew, which is kept for a broker that loses it."""
        prompts, seeds = (sum(len(each or b"") for each in parts) for parts in (self.prompts, self.seeds))
        bodies = self.n * prompts + len(self.prompts) * seeds + len(self.choices) * len(self.shared_json)
        echoes = 2 * self.n * prompts if self.echoes and not self.stream else 0  # In the choices, and in the reply.
        return prompts + seeds + len(self.shared_json) + (bodies if prompts or seeds else 0) + echoes

    def request_id(self, choice: int) -> str:
        return f"{self.id}-{choice}" if choice else self.id

    def request_body(self, choice: int) -> bytes:
        # The parts are spliced as bytes, so that a large body is encoded once however many choices there are.
        fields = {b"prompt": self.prompts[choice // self.n], b"seed": self.seeds[choice % self.n]}
        own = [b'"%b":%b,' % (name, value) for name, value in fields.items() if value]
        return b"".join([b"{", *own, self.shared_json[1:]]) if own else self.shared_json

    def echoed(self, choice: int, text: str = "") -> Encoded:
        """For a call that `echoes`: the choice's prompt, followed by the text."""
        return Encoded((self.prompts[choice // self.n] or b'""')[:-1] + to_json(text)[1:])


def parse_call(endpoint: Endpoint, body: bytes, headers: Mapping[str, str], model: str | None) -> Call:
    """Raises `HttpError`. Header names are in lower case. With no `model`, admission checks the body's."""
    try:
        fields = load_body(body)
    except RequestError as error:
        raise HttpError.of(error.failure) from None
    if model is not None and isinstance(fields.get("model"), str) and fields["model"] != model:
        raise unknown_model([model])
    return call_of(endpoint, fields, headers)


def call_of(endpoint: Endpoint, given: dict[str, Any], headers: Mapping[str, str]) -> Call:
    """Like `parse_call`, for a body that is read already."""
    fields = {name: value for name, value in given.items() if value is not None}
    try:
        respell(fields)
    except RequestError as error:
        raise HttpError.of(error.failure) from None
    _add_rank(fields, headers)
    key = _idempotency_key(headers)
    call_sha256 = hashlib.sha256(to_json([endpoint, sorted(fields.items())])).hexdigest() if key else None

    stream = fields.setdefault("stream", False)
    if not isinstance(stream, bool):
        raise bad_request("`stream` must be true or false.", "stream")
    include_usage = _take_stream_options(fields)
    n = _take_n(fields)
    prompts = _chat_prompts(fields) if endpoint == "chat" else _take_legacy_fields(fields)
    if n * len(prompts) > MAX_CHOICES:
        raise bad_request(f"The number of prompts times `n` must be at most {MAX_CHOICES}.", "prompt")
    echoes = endpoint == "text" and _take_echo(fields, prompts)
    seeds = _seeds(fields.pop("seed", None), n)
    if key:
        # Admission ignores this field. With it, each request's hash covers the whole call, so a reused key is noticed.
        fields["stream_options"] = {"call_sha256": call_sha256}
    name = hashlib.sha256(key.encode()).hexdigest()[:32] if key else secrets.token_hex(16)
    return Call(
        endpoint=endpoint,
        id=f"chatcmpl-{name}" if endpoint == "chat" else f"cmpl-{name}",
        stream=stream,
        include_usage=include_usage,
        logprobs=fields.get("logprobs") is True,
        constrained="tools" in fields or not CONSTRAINT_ALIASES.isdisjoint(fields),
        n=n,
        keyed=key is not None,
        seen=_last_event_id(headers, n * len(prompts), resumable=stream and key is not None),
        prompts=tuple(None if prompt is None else to_json(prompt) for prompt in prompts),
        seeds=tuple(None if seed is None else to_json(seed) for seed in seeds),
        shared_json=to_json(dict(sorted(fields.items()))),
        echoes=echoes,
    )


def _add_rank(fields: dict[str, Any], headers: Mapping[str, str]) -> None:
    name = "X-data-parallel-rank"
    if (text := headers.get(name.lower())) is None:
        return
    if not _RANK.fullmatch(text):
        raise bad_request(f"The header `{name}` must be an integer, from 0 up.", name)
    if fields.setdefault("data_parallel_rank", int(text)) != int(text):
        raise bad_request(f"The header `{name}` and `data_parallel_rank` differ. Give one.", name)


def _idempotency_key(headers: Mapping[str, str]) -> str | None:
    key = headers.get("idempotency-key")
    if key is not None and not 1 <= len(key) <= _MAX_KEY_CHARS:
        raise bad_request(f"`Idempotency-Key` must have 1 to {_MAX_KEY_CHARS} characters.", "Idempotency-Key")
    return key


def _last_event_id(headers: Mapping[str, str], choices: int, *, resumable: bool) -> tuple[int, ...] | None:
    name = "Last-Event-ID"
    if not (text := headers.get(name.lower())):
        return None
    if not resumable:
        raise bad_request(f"`{name}` needs `stream: true` and the first call's `Idempotency-Key`.", name)
    if not _EVENT_ID.fullmatch(text) or text.count(".") + 1 != choices:
        raise bad_request(f"`{name}` must be the `id` of an event of this call's stream.", name)
    return tuple(map(int, text.split(".")))


def _take_stream_options(fields: dict[str, Any]) -> bool:
    options = fields.pop("stream_options", {})
    if not isinstance(options, dict):
        raise bad_request("`stream_options` must be an object.", "stream_options")
    if not isinstance(wanted := options.get("include_usage"), bool | None):
        param = "stream_options.include_usage"
        raise bad_request(f"`{param}` must be true or false.", param)
    return bool(wanted)


def _take_echo(fields: dict[str, Any], prompts: list[Any]) -> bool:
    """Any other use of `echo` is left for admission to refuse."""
    is_text = all(isinstance(each, str) for each in prompts)
    if fields.get("echo") is True and is_text and not fields.get("logprobs"):
        return bool(fields.pop("echo"))
    return False


def _take_n(fields: dict[str, Any]) -> int:
    n = fields.pop("n", fields.get("n_cmpl", 1))
    if fields.pop("n_cmpl", n) != n:
        raise bad_request("`n_cmpl` and `n` differ. Give one.", "n_cmpl")
    if type(n) is not int or not 1 <= n <= MAX_CHOICES:
        raise bad_request(f"`n` must be an integer from 1 to {MAX_CHOICES}.", "n")
    if fields.pop("best_of", n) not in (1, n):
        raise bad_request("`best_of` can only equal `n`: every answer made is returned.", "best_of")
    return n


def _chat_prompts(fields: dict[str, Any]) -> list[Any]:
    if "prompt" in fields:
        raise bad_request("`prompt` belongs to /v1/completions. Give `messages` here.", "prompt")
    if "messages" not in fields:
        raise bad_request("`messages` is required.", "messages")
    return [None]


def _take_legacy_fields(fields: dict[str, Any]) -> list[Any]:
    """Translate the fields that only /v1/completions has into a request's fields, and return the prompts."""
    for name in ("messages", "tools"):
        if name in fields:
            raise bad_request(f"`{name}` belongs to /v1/chat/completions.", name)
    if fields.pop("suffix", "") != "":
        raise bad_request("`suffix` is not supported. Write the model's own infill markers in `prompt`.", "suffix")
    if "max_completion_tokens" not in fields:
        fields.setdefault("max_tokens", _LEGACY_MAX_TOKENS)
    if not isinstance(count := fields.get("logprobs", False), bool):
        if type(count) is not int or not 0 <= count <= _MAX_TOP_LOGPROBS:
            raise bad_request(f"`logprobs` must be an integer from 0 to {_MAX_TOP_LOGPROBS}.", "logprobs")
        if fields.setdefault("top_logprobs", count) != count:
            raise bad_request("`logprobs` and `top_logprobs` differ. Give one.", "top_logprobs")
        fields["logprobs"] = True
    if (prompt := fields.pop("prompt", None)) is None:
        raise bad_request("`prompt` is required.", "prompt")
    several = isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt)
    return prompt if several else [prompt]


def _seeds(seed: Any, n: int) -> list[Any]:
    """The first choice keeps the seed. The others get hashes of it, so that seeds 1 and 2 share no choice."""
    if seed is None:
        return [None] * n  # Admission draws one for each request.
    derived = (int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8]) for choice in range(1, n))
    return [seed, *derived]
