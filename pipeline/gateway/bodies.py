"""Reads calls' bodies, and bounds the memory that one tenant's open calls hold."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from starlette.requests import ClientDisconnect, Request

from ..api.openai.errors import HttpError, hung_up

_BODY_TIMEOUT_S = 60.0
_MAX_OPEN_BYTES = 128 * 2**20


class OpenBodies:
    """The bytes of the bodies in each tenant's open calls."""

    def __init__(self) -> None:
        self._bytes: Counter[str] = Counter()  # It has an entry for each tenant that --api-key names, at most.

    def check_room(self, tenant: str, size: int) -> None:
        if self._bytes[tenant] and self._bytes[tenant] + size > _MAX_OPEN_BYTES:
            message = f"This tenant's open calls hold {_MAX_OPEN_BYTES >> 20} MiB of bodies, the limit. Try later."
            raise HttpError(429, "overloaded", message, retryable=True)

    @contextmanager
    def holding(self, tenant: str, size: int) -> Iterator[None]:
        self._bytes[tenant] += size
        try:
            yield
        finally:
            self._bytes[tenant] -= size

    async def read(self, tenant: str, request: Request, limit: int) -> bytes:
        if (declared := int(request.headers.get("content-length", 0))) > limit:
            raise _too_large(limit)
        self.check_room(tenant, declared)
        body = bytearray()
        try:
            with anyio.fail_after(_BODY_TIMEOUT_S):
                async for piece in request.stream():
                    self.check_room(tenant, len(piece))
                    self._bytes[tenant] += len(piece)
                    body += piece
                    if len(body) > limit:
                        raise _too_large(limit)
        except ClientDisconnect:
            raise hung_up() from None
        except TimeoutError:
            message = f"The body did not arrive within {_BODY_TIMEOUT_S:g} s."
            raise HttpError(408, "timeout", message, retryable=True) from None
        finally:
            self._bytes[tenant] -= len(body)
        return bytes(body)


def _too_large(limit: int) -> HttpError:
    return HttpError(413, "too_large", f"The body is over {limit} bytes, the broker's limit for a message.")
