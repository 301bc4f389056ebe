"""What a line of the input asks for, and the line of the output that answers it. Both are in OpenAI's batch format."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Literal

from ...schemas.errors import Failure, RequestError, invalid_request
from ...schemas.request import load_body
from ..api.json_text import Encoded, to_json, to_json_line
from ..api.openai.parser import Endpoint
from ..config.text_files import chunks_of, is_readable
from .splitting import MAX_ENTRY_CHARS, Piece, pieces_of

KEY_PREFIX = "batch_line_"

LineEndpoint = Endpoint | Literal["responses"]

_ENDPOINTS: dict[str, LineEndpoint] = {"/chat/completions": "chat", "/completions": "text", "/responses": "responses"}
_ENVELOPE = ("custom_id", "method", "url", "body")
_MAX_CUSTOM_ID_CHARS = 1024


@dataclass(frozen=True)
class Entry:
    line: int
    custom_id: str | int | None
    endpoint: LineEndpoint | None = None
    """None for a bare body."""
    body: bytes = b""
    problem: Failure | None = None

    @property
    def key(self) -> str:
        """The output line's `id`. It is a hash of the request, so a reply never matches an edited line."""
        asked = [self.custom_id, self.endpoint, self.line if self.problem else None, str(self.problem)]
        return KEY_PREFIX + hashlib.sha256(json.dumps(asked).encode() + self.body).hexdigest()[:32]

    def answered(self, request_id: str, reply: bytes) -> bytes:
        response = {"status_code": 200, "request_id": request_id, "body": Encoded(reply)}
        return output_line({"id": self.key, "custom_id": self.custom_id, "response": response, "error": None})

    def failed(self, why: Failure) -> bytes:
        error = {"line": self.line, **why.model_dump()}
        return output_line({"id": self.key, "custom_id": self.custom_id, "response": None, "error": error})

    def as_repeat_of(self, line: int) -> "Entry":
        why = invalid_request(f"Line {line} has the same `custom_id`. Give each line its own.", "custom_id")
        # Drop the `custom_id`, so that a reader who indexes the output by it keeps the first line's reply.
        return replace(self, custom_id=None, problem=why.failure)


def output_line(fields: dict[str, Any]) -> bytes:
    return to_json_line(fields) + b"\n"


def kind_of_answer(line: bytes) -> str:
    """Whether an answered line is whole, shortened or cut. With several choices, the worst counts."""
    match json.loads(line):
        case {"response": {"body": {"choices": list(choices)}}}:
            early = [each.get("shortened") for each in choices if each.get("finish_reason") == "length"]
            return "cut" if None in early else "shortened" if any(early) else "whole"
    return "whole"


def entries_in(file: BinaryIO, *, any_model: bool = False) -> Iterator[Entry]:
    """A line that cannot be read is an entry too, with its `problem`."""
    for number, piece in enumerate(pieces_of(chunks_of(file)), 1):
        custom_id = None
        try:
            custom_id = _custom_id(_parse(piece), default=f"request-{number}")
            endpoint, body = _request(load_body((piece.text or "").encode()))
        except RequestError as error:
            yield Entry(piece.line, custom_id, problem=error.failure)
        else:
            if any_model:
                body.pop("model", None)
            yield Entry(piece.line, custom_id, endpoint, to_json(body))


def _parse(piece: Piece) -> dict[str, Any]:
    if piece.text is None:
        raise RequestError("too_large", "admission", f"Line {piece.line} is over {MAX_ENTRY_CHARS} characters.")
    if not is_readable(piece.text):
        raise invalid_request(f"Line {piece.line} is not UTF-8 or UTF-16. Save the file as UTF-8.")
    try:
        fields = json.loads(piece.text)
    except json.JSONDecodeError as error:
        if error.pos >= len(piece.text):
            raise invalid_request(f"The JSON that begins on line {piece.line} is never closed.") from None
        raise invalid_request(f"Line {piece.line + error.lineno - 1} is not JSON: see column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise invalid_request(f"Line {piece.line} nests too deeply, or holds a huge number.") from None
    if not isinstance(fields, dict):
        raise invalid_request(f"Line {piece.line} is not a JSON object.")
    return fields


def _custom_id(fields: dict[str, Any], default: str) -> str | int:
    custom_id = fields.get("custom_id")
    if custom_id is None:
        return default
    text = str(custom_id)
    if isinstance(custom_id, bool) or not isinstance(custom_id, str | int) or not is_readable(text):
        raise invalid_request("`custom_id` must be text or an integer.", "custom_id")
    if len(text) > _MAX_CUSTOM_ID_CHARS:
        raise invalid_request(f"`custom_id` must have at most {_MAX_CUSTOM_ID_CHARS} characters.", "custom_id")
    return custom_id


def _request(fields: dict[str, Any]) -> tuple[LineEndpoint | None, dict[str, Any]]:
    if fields.keys().isdisjoint(("body", "url", "method")):
        return None, {name: value for name, value in fields.items() if name != "custom_id"}
    if unknown := [name for name in fields if name not in _ENVELOPE]:
        raise invalid_request(f"Unknown field `{unknown[0]}`. A request's fields go inside `body`.", unknown[0])
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise invalid_request("`method` must be POST.", "method")
    if not isinstance(body := fields.get("body"), dict):
        raise invalid_request("`body` must be an object.", "body")
    if not (url := fields.get("url")):
        return None, body
    path = "/" + str(url).strip("/ ")
    if endpoint := next((endpoint for ending, endpoint in _ENDPOINTS.items() if path.endswith(ending)), None):
        return endpoint, body
    raise invalid_request("`url` must be /v1/chat/completions, /v1/completions, or over HTTP /v1/responses.", "url")
