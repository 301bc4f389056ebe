"""Waiting with a time limit, where it is done for every message."""

import asyncio
from collections import deque

from .connection import Msg


class Wakeup:
    """For one waiter at a time. A ring that nobody waits for is not remembered.

    A cancel scope with a deadline costs as much as handling the message. Here a timer outlives the wait that armed it,
    and serves the later ones for as long as it is not late for them.
    """

    def __init__(self) -> None:
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0

    def ring(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def wait(self, seconds: float) -> asyncio.Future[None]:
        """Done at the next ring, or after `seconds`."""
        loop = asyncio.get_running_loop()
        self._waiter, self._deadline = loop.create_future(), loop.time() + seconds
        if self._timer and self._timer.when() > self._deadline:
            self._timer.cancel()
            self._timer = None
        self._timer = self._timer or loop.call_at(self._deadline, self._on_timer)
        return self._waiter

    def _on_timer(self) -> None:
        assert self._timer
        assert self._waiter
        armed_for, self._timer = self._timer.when(), None
        if armed_for >= self._deadline:
            self.ring()
        elif not self._waiter.done():
            self._timer = self._waiter.get_loop().call_at(self._deadline, self._on_timer)


class RingBuffer(Wakeup):
    """A subscription's newest messages."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.messages: deque[Msg] = deque(maxlen=limit)

    def put(self, message: Msg) -> None:
        self.messages.append(message)
        self.ring()
