"""Keeps the last part of a stream free for endings, so that a request can always be told that storage is full.

A write of text, tokens or a job first takes room here, and an ending does not. To spare a call for each write, a
process allows itself a part of the free room, and asks the broker again once that is spent or old.
"""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from ...schemas.errors import Failure, Stage, failure

MESSAGE_OVERHEAD_BYTES = 150
"""About what the broker adds to a message: its subject, headers and framing."""

_USABLE = 0.95
_WRITERS = 16
_ALLOWANCE_S = 1.0
_POLL_S = 0.2
# The writers that hold the most give up first, and the room that they free lets the others go on.
_LARGE_HOLDER = 0.01
_LARGE_HOLDER_WAITS_S = 3.0
_OTHERS_WAIT_S = 10.0


class NoRoom(Exception):
    """The stream is full. With `ever`, the message is larger than the stream."""

    def __init__(self, *, ever: bool = False) -> None:
        self._ever = ever

    def failure(self, stage: Stage) -> Failure:
        if self._ever:
            return failure("too_large", stage, "The request or its answer is larger than the deployment can store.")
        return failure("overloaded", stage, "The deployment's storage is full. Try again later.")


class Room:
    def __init__(self, info: Callable[[], Awaitable[dict[str, Any]]]) -> None:
        self._info = info
        self._answered: anyio.Event | None = None
        self._usable = self._free = self._allowance = 0.0
        self._asked_at = -math.inf

    async def take(self, size: int, *, held: int) -> None:
        """Wait a few seconds for room, and then raise `NoRoom`. `held` is what the request has in the stream."""
        size, waited_s = size + MESSAGE_OVERHEAD_BYTES, 0.0
        while not (self._spend(size) or await self._ask_for(size)):
            if size > self._usable:
                raise NoRoom(ever=True)
            if waited_s >= (_LARGE_HOLDER_WAITS_S if held > _LARGE_HOLDER * self._usable else _OTHERS_WAIT_S):
                raise NoRoom
            await anyio.sleep(_POLL_S)
            waited_s += _POLL_S

    def _spend(self, size: int) -> bool:
        if size > self._allowance or time.monotonic() - self._asked_at > _ALLOWANCE_S:
            return False
        self._allowance -= size
        self._free -= size
        return True

    async def _ask_for(self, size: int) -> bool:
        # Writers wait for one call and wake together. A lock would pass only one of them in each turn of a busy loop.
        while self._answered:
            await self._answered.wait()
            if self._spend(size):
                return True
        if size <= self._free or time.monotonic() - self._asked_at >= _POLL_S:
            self._answered = answered = anyio.Event()
            try:
                info = await self._info()
            finally:
                self._answered = None
                answered.set()
            limit = info["config"]["max_bytes"]
            self._usable = _USABLE * limit if limit > 0 else 2.0**63
            self._free, self._asked_at = self._usable - info["state"]["bytes"], time.monotonic()
            self._allowance = max(self._free / _WRITERS, size if size <= self._free else 0)
        return self._spend(size)
