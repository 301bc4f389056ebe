"""Ends a process that hangs, so that its requests go on elsewhere as they do after a crash.

The event loop watches the worker's threads, such as the engine's. A thread watches the event loop. If native code hangs
with the interpreter lock held, neither can run, and faulthandler's timer ends the process.

Invariant: the first two count only time in which the process ran, so a process that was paused is not taken for hung.
"""

import faulthandler
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

import anyio

log = logging.getLogger(__name__)

LEAST_TIMEOUT_S = 15.0
"""For everything but the engine, however short --step-timeout is. Other work shows no progress until it is done."""
_TICK_S = 0.25
_STDERR = 2


class Hung(Exception):
    """A worker's thread has made no progress for too long."""


class Stall:
    """For how long some work has made no progress. `progress` gives a value that changes with it, or None if idle."""

    def __init__(self, progress: Callable[[], object], timeout_s: float) -> None:
        self._progress, self.timeout_s = progress, timeout_s
        self._last: object = None
        self._seconds, self._checked_at = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        return self._seconds if self._progress() == self._last else 0.0

    @property
    def is_hang(self) -> bool:
        return self.seconds >= self.timeout_s

    def check(self) -> None:
        """Call this on every tick. A longer gap means that the caller did not run either, and is not counted."""
        value, now = self._progress(), time.monotonic()
        is_stalled = value is not None and value == self._last
        self._seconds = self._seconds + min(now - self._checked_at, 2 * _TICK_S) if is_stalled else 0.0
        self._last, self._checked_at = value, now


class Watchdog:
    def __init__(self, step_timeout_s: float) -> None:
        self._ticks = 0
        self.loop = Stall(lambda: self._ticks, max(step_timeout_s, LEAST_TIMEOUT_S))

    async def serve(self, work: Stall | None) -> None:
        """Raises `Hung`. The thread goes on after this has ended, and so also ends a process whose exit hangs."""
        threading.Thread(target=self._watch_the_loop, name="watchdog", daemon=True).start()
        while not (work and work.is_hang):
            await anyio.sleep(_TICK_S)
            self._ticks += 1
            if work:
                work.check()
        raise Hung(f"no progress for {work.timeout_s:g} s (--step-timeout); the threads are at:\n{_stacks()}")

    def _watch_the_loop(self) -> None:
        while not self.loop.is_hang:
            faulthandler.dump_traceback_later(2 * self.loop.timeout_s, file=_STDERR, exit=True)
            for _ in range(4):
                time.sleep(_TICK_S)
                self.loop.check()
        log.critical("the event loop has not run for %g s; the threads are at:\n%s", self.loop.timeout_s, _stacks())
        os._exit(1)


def _stacks() -> str:
    frames = sys._current_frames()
    threads = [(each.name, frames[each.ident]) for each in threading.enumerate() if each.ident in frames]
    return "".join(f"{name}:\n{''.join(traceback.format_stack(frame, limit=6))}" for name, frame in threads)
