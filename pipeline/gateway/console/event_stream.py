"""Writes one request's events as server-sent events. A reader who leaves does not cancel the request."""

import json
from collections.abc import Callable
from contextlib import aclosing

import anyio
from starlette.types import Receive, Scope, Send

from ...client import Handle, HeadraceError
from ..completions import STREAM_HEADERS, http_error

_TICK_S = 0.5
_TICKS_A_KEEP_ALIVE = 10


class EventStream:
    def __init__(self, handle: Handle, after: int, is_draining: Callable[[], bool]) -> None:
        self._handle, self._after, self._is_draining = handle, after, is_draining

    async def __call__(self, _: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def stop_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async def keep_alive() -> None:
            ticks = 0
            while not self._is_draining():
                await anyio.sleep(_TICK_S)
                if (ticks := ticks + 1) % _TICKS_A_KEEP_ALIVE == 0:
                    await write(b": keep-alive\n\n")
            tasks.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        handle, is_from_the_start = self._handle, self._after < 0
        events = handle._events_or_result(result_will_do=True) if is_from_the_start else handle.events(self._after)
        async with anyio.create_task_group() as tasks, aclosing(events):
            tasks.start_soon(stop_on_disconnect)
            tasks.start_soon(keep_alive)
            try:
                async for event in events:
                    data = b"id: %d\ndata: %b\n\n" % (event.seq, event.encode())
                    del event  # With logprobs it is large, and the write may wait long.
                    await write(data)
            except HeadraceError as error:
                await write(b"event: failure\ndata: %b\n\n" % json.dumps(http_error(error).body).encode())
            tasks.cancel_scope.cancel()
        await send({"type": "http.response.body", "body": b""})
