"""Reads calls' bodies and sends their replies, and bounds the memory that one tenant's open calls hold."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..api.json_text import to_json
from ..api.openai.errors import HttpError, hung_up
from ..api.translation import Translation
from ..requests.jobs import memory_for_json

_BODY_TIMEOUT_S = 60.0
_MAX_OPEN_BYTES = 128 * 2**20
_MAX_BYTES_OF_A_CALL = 160 * 2**20
_PIECE_BYTES = 64 * 1024
CHOICE_BYTES = 32 * 1024
"""What following one request takes, apart from its body."""
CHOICE_WITH_LOGPROBS_BYTES = 96 * 1024


class OpenBodies:
    """The bytes that each tenant's open calls hold."""

    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()  # It has an entry for each tenant that --api-key names, at most.

    def check_room(self, tenant: str, size: int) -> None:
        check_call_size(size)
        if self._bytes[tenant] and self._bytes[tenant] + size > _MAX_OPEN_BYTES:
            message = f"This tenant's open calls hold {_MAX_OPEN_BYTES >> 20} MiB, the limit. Try later."
            raise HttpError(429, "overloaded", message, retryable=True)

    @contextmanager
    def holding(self, tenant: str, size: int) -> Iterator[None]:
        self._bytes[tenant] += size
        try:
            yield
        finally:
            self._bytes[tenant] -= size

    async def read(self, tenant: str, request: Request, limit: int) -> bytearray:
        if (declared := int(request.headers.get("content-length", 0))) > limit:
            raise _too_large(limit)
        self.check_room(tenant, declared)
        # The room is taken at once. Bodies that grow side by side, or are copied, leave as much again in unused gaps.
        body, size = bytearray(declared), 0
        self._bytes[tenant] += declared
        try:
            with anyio.fail_after(_BODY_TIMEOUT_S):
                async for piece in request.stream():
                    if (end := size + len(piece)) > limit:
                        raise _too_large(limit)
                    if end > len(body):  # It comes in chunks, with no length declared.
                        self.check_room(tenant, end - len(body))
                        self._bytes[tenant] += end - len(body)
                    body[size:end], size = piece, end
        except ClientDisconnect:
            raise hung_up() from None
        except TimeoutError:
            message = f"The body did not arrive within {_BODY_TIMEOUT_S:g} s."
            raise HttpError(408, "timeout", message, retryable=True) from None
        finally:
            self._bytes[tenant] -= len(body)
        del body[size:]  # A body in chunks may be shorter than a length that is declared as well.
        return body

    def replying(self, tenant: str, reply: ASGIApp, *, may_refuse: bool) -> ASGIApp:
        """The same reply. A large one counts until its caller has read it."""
        if not isinstance(reply, Response) or (size := len(getattr(reply, "body", b""))) <= _PIECE_BYTES:
            return reply
        if may_refuse:
            self.check_room(tenant, size)

        async def send_it(_scope: Scope, _receive: Receive, send: Send) -> None:
            with self.holding(tenant, size):
                await send_in_pieces(reply, send)

        return send_it


def bytes_held(translation: Translation) -> int:
    """What a call's own text takes while it runs: its bodies, its echoes, and the fields that its response repeats."""
    repeated = memory_for_json(to_json(translation.repeated)) if translation.repeated else 0
    return translation.call.bytes_held + repeated


def check_call_size(size: int) -> None:
    if size > _MAX_BYTES_OF_A_CALL:
        message = f"The call's choices would hold over {_MAX_BYTES_OF_A_CALL >> 20} MiB together. Ask for fewer."
        raise HttpError(413, "too_large", message, "n")


async def send_in_pieces(response: Response, send: Send) -> None:
    """Returns once the caller has nearly all of it. The server would copy a whole body into its buffer, and return."""
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    body = response.body
    for at in range(0, len(body) or 1, _PIECE_BYTES):
        end = at + _PIECE_BYTES
        await send({"type": "http.response.body", "body": body[at:end], "more_body": end < len(body)})


def _too_large(limit: int) -> HttpError:
    return HttpError(413, "too_large", f"The body is over {limit} bytes, the broker's limit for a message.")
