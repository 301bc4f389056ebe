"""Interrupts one request's work that is stuck on the event loop, so that the request ends and the process goes on.

A timer's signal handler runs on the main thread, in the middle of the stuck code, and raises there. That stops Python
loops, regular expressions and waits. Native code that ignores signals is left to the watchdog.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_TICK_S = 0.5
_CPU_S = 2.0
# For work that is blocked. The ticks of a paused process merge into one, so a pause does not count.
_MAX_TICKS = 16


class Stuck(Exception):
    """Its traceback shows where."""


class Interrupter:
    def __init__(self) -> None:
        self._progress: Callable[[], int] | None = None
        self._calls = self._ticks = 0
        self._last, self._cpu_at = (0, 0), 0.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = signal.signal(signal.SIGALRM, self._on_tick)
        signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def call(self, work: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Raises `Stuck` if `work` goes on for too long with no change in `progress`."""
        self._calls += 1
        self._progress = progress
        try:
            return work()
        finally:
            self._progress = None

    def _on_tick(self, *_: object) -> None:
        if self._progress is None:
            return
        if (now := (self._calls, self._progress())) != self._last:
            self._last, self._ticks, self._cpu_at = now, 0, time.thread_time()
            return
        self._ticks += 1
        if self._ticks >= _MAX_TICKS or time.thread_time() - self._cpu_at >= _CPU_S:
            self._progress = None
            raise Stuck
