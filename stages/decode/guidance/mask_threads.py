"""Runs grammar work off the step thread, where it can be slow or stuck without holding anyone else up.

A thread cannot be stopped. So one whose task is overdue is left to it, and another takes over the queue.
"""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ...isolation.forkserver import STACK_BYTES

T = TypeVar("T")


class MaskThreadsWedged(Exception):
    """Every mask thread is stuck in a grammar. Only a new process gets them back."""


@dataclass(eq=False, slots=True)
class Task(Generic[T]):
    work: Callable[[], T]
    outcome: T | Exception | None = None
    started: float | None = None
    finished: float | None = None
    abandoned: bool = False
    thread_id: int = 0

    def seconds(self, now: float) -> float:
        return 0.0 if self.started is None else (self.finished or now) - self.started


@dataclass(eq=False)
class _Lane(Generic[T]):
    has_work: threading.Condition
    queue: deque[Task[T]] = field(default_factory=deque)
    busy: list[Task[T]] = field(default_factory=list)
    threads: int = 0


class MaskThreads(Generic[T]):
    """Two lanes of up to `limit` threads each: requests known to be slow never take a thread from the others."""

    def __init__(self, *, limit: int, patience_s: float, stuck_s: float) -> None:
        self._limit = limit
        self._patience_s = patience_s
        self._stuck_s = stuck_s
        # More threads than this only contend for the interpreter lock and for the model's cores.
        self._width = max(1, min(4, (os.cpu_count() or 1) // 4))
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._quick: _Lane[T] = _Lane(threading.Condition(self._lock))
        self._slow: _Lane[T] = _Lane(threading.Condition(self._lock))
        self._closed = False

    def submit(self, work: Callable[[], T], *, slow: bool) -> Task[T]:
        task, lane = Task(work), self._slow if slow else self._quick
        with self._lock:
            lane.queue.append(task)
            self._staff(lane)
        return task

    def abandon(self, task: Task[T]) -> None:
        with self._lock:
            task.abandoned = True
            overdue = task.finished is None and task.seconds(time.monotonic()) > self._patience_s
            if overdue and sys.platform == "linux":
                # Nobody wants the result, so it should not cost the model a core. The thread ends with the task.
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, task.thread_id, 19)

    def wait_for_quick(self) -> None:
        """Return once each task of the quick lane is done, overdue, or has no thread to run on."""
        lane = self._quick
        if not (lane.queue or lane.busy or self._slow.queue or self._slow.busy):
            return
        with self._lock:
            self._staff(self._slow)
            while True:
                overdue = self._staff(lane)
                if len(lane.busy) == overdue and (not lane.queue or overdue == self._limit):
                    break
                now = time.monotonic()
                left = (self._patience_s - task.seconds(now) for task in lane.busy)
                self._progress.wait(min((each for each in left if each > 0), default=self._patience_s))
            if any(self._running_longer(each, self._stuck_s) >= self._limit for each in (lane, self._slow)):
                raise MaskThreadsWedged(f"{self._limit} mask threads have been stuck for over {self._stuck_s:g} s")

    def wait_for_any(self, tasks: list[Task[T]], timeout_s: float) -> None:
        with self._lock:
            self._progress.wait_for(lambda: any(task.finished for task in tasks), timeout_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for lane in (self._quick, self._slow):
                lane.has_work.notify_all()

    def _running_longer(self, lane: _Lane[T], seconds: float) -> int:
        now = time.monotonic()
        return sum(task.seconds(now) > seconds for task in lane.busy)

    def _staff(self, lane: _Lane[T]) -> int:
        """See that the queue has a thread to serve it. Gives the number of overdue tasks."""
        overdue = self._running_longer(lane, self._patience_s)
        if lane.queue:
            if lane.threads < min(self._limit, overdue + self._width):
                self._start_thread(lane)
                lane.threads += 1
            lane.has_work.notify()
        return overdue

    def _start_thread(self, lane: _Lane[T]) -> None:
        usual = threading.stack_size(2 * STACK_BYTES)  # An overflow would end the process.
        try:
            # A daemon, because a stuck thread must not keep the process from ending.
            threading.Thread(target=self._serve, args=(lane,), name="mask", daemon=True).start()
        finally:
            threading.stack_size(usual)

    def _serve(self, lane: _Lane[T]) -> None:
        while task := self._take(lane):
            try:
                task.outcome = task.work()
            except Exception as error:  # noqa: BLE001 - It ends the request that the task belongs to.
                task.outcome = error
            with self._lock:
                task.finished = time.monotonic()
                lane.busy.remove(task)
                overdue = task.seconds(task.finished) > self._patience_s
                if overdue or not lane.queue:
                    self._progress.notify()
                if overdue:
                    lane.threads -= 1
                    self._staff(lane)
                    return

    def _take(self, lane: _Lane[T]) -> Task[T] | None:
        with self._lock:
            while not self._closed:
                if not lane.queue:
                    lane.has_work.wait()
                elif (task := lane.queue.popleft()).abandoned:
                    self._progress.notify()
                else:
                    task.started, task.thread_id = time.monotonic(), threading.get_native_id()
                    lane.busy.append(task)
                    return task
            return None
