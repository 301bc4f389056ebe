"""Bounds the logprobs that one tenant's calls keep for their responses, which can be 300 times the text's size.

While a call waits here, the broker holds its events, as it does for a stream that is read slowly.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

from ..api.openai.errors import HttpError

_FREE_BYTES = 64 * 1024  # A call that keeps no more than this never waits.
_BYTES_OF_A_TENANT = 32 * 2**20
_BYTES_OF_A_CALL = 48 * 2**20

Keep = Callable[[int], Awaitable[None]]


class KeptLogprobs:
    def __init__(self) -> None:
        self._sizes: dict[str, dict[object, int]] = {}  # It has an entry for each tenant that --api-key names, at most.
        self._freed = anyio.Event()

    @contextmanager
    def for_call(self, tenant: str) -> Iterator[Keep]:
        """Yields a function to tell how many bytes the call keeps. It returns once the call may take more."""
        call, sizes = object(), self._sizes.setdefault(tenant, {})

        def release() -> None:
            if sizes.pop(call, None):
                self._freed.set()
                self._freed = anyio.Event()

        async def keep(size: int) -> None:
            if size <= _FREE_BYTES:
                release()
                return
            check_size(size)
            sizes[call] = size
            # The call that came first always goes on, so that the others get room in the end.
            while next(iter(sizes)) is not call and sum(sizes.values()) > _BYTES_OF_A_TENANT:
                await self._freed.wait()

        try:
            yield keep
        finally:
            release()


def check_size(size: int) -> None:
    if size <= _BYTES_OF_A_CALL:
        return
    message = (
        f"The response would hold over {_BYTES_OF_A_CALL >> 20} MiB of logprobs. Ask for fewer tokens, choices or"
        " `top_logprobs`, or call /v1/chat/completions with `stream: true`."
    )
    raise HttpError(413, "too_large", message, "top_logprobs")
