"""Runs grammar work on other threads than the step's, so that a slow or stuck grammar delays only its own request.

A thread cannot be stopped. When a task is overdue (it has run for `patience_s`), its thread ends with that task and a
new thread serves the queue. Invariant: one lock guards both pools, and a task's outcome is set before `finished` is.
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
    """Many threads are stuck in the grammars of requests that have ended. Only a new process is rid of them."""


@dataclass(eq=False, slots=True)
class Task(Generic[T]):
    work: Callable[[], T]
    outcome: T | Exception | None = None
    started: float | None = None
    finished: float | None = None
    abandoned: bool = False
    thread_id: int = 0
    niceness: int = 0
    watched_s: float = 0.0
    """For how long the step thread has seen the task running. A pause of the whole process adds little to it."""
    cpu_clock: int = time.CLOCK_PROCESS_CPUTIME_ID
    cpu_started: float = 0.0
    cpu_used: float | None = None

    def seconds(self, now: float) -> float:
        return 0.0 if self.started is None else (self.finished or now) - self.started

    def cpu_seconds(self) -> float:
        """The processor time of a task that has started."""
        with contextlib.suppress(OSError):  # The clock goes with its thread, which has set `cpu_used` by then.
            so_far = time.clock_gettime(self.cpu_clock) - self.cpu_started
            return so_far if self.cpu_used is None else self.cpu_used
        return self.cpu_used or 0.0


@dataclass(eq=False)
class _Pool(Generic[T]):
    has_work: threading.Condition
    queue: deque[Task[T]] = field(default_factory=deque)
    busy: list[Task[T]] = field(default_factory=list)
    threads: int = 0


class MaskThreads(Generic[T]):
    """A quick and a slow pool of up to `limit` threads each, so that slow requests take no thread from the others."""

    def __init__(self, *, limit: int, patience_s: float, stuck_s: float, max_stuck: int | None = None) -> None:
        """A thread is stuck if its task is abandoned and has run for `stuck_s`."""
        self._limit = limit
        self._max_stuck = max_stuck or limit
        self._patience_s = patience_s
        self._stuck_s = stuck_s
        # More threads than this only contend for the interpreter lock and for the model's cores.
        self._concurrency = max(1, min(4, (os.cpu_count() or 1) // 4))
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._quick: _Pool[T] = _Pool(threading.Condition(self._lock))
        self._slow: _Pool[T] = _Pool(threading.Condition(self._lock))
        self._closed = False

    def submit(self, work: Callable[[], T], *, slow: bool) -> Task[T]:
        task, pool = Task(work), self._slow if slow else self._quick
        with self._lock:
            pool.queue.append(task)
            self._ensure_thread(pool)
        return task

    def abandon(self, task: Task[T]) -> None:
        with self._lock:
            task.abandoned = True
        self.lower_priority(task, 19)  # Nobody wants the result, so it should not take a core from the model.

    def lower_priority(self, task: Task[T], niceness: int) -> None:
        """Only an overdue task is lowered, because its thread is not used again."""
        with self._lock:
            overdue = task.finished is None and task.seconds(time.monotonic()) > self._patience_s
            if overdue and niceness > task.niceness and sys.platform == "linux":
                task.niceness = niceness
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, task.thread_id, os.nice(0) + niceness)

    def wait_for_quick(self) -> None:
        """Return once each task of the quick pool is done, overdue, or has no thread to run on."""
        pool = self._quick
        if not (pool.queue or pool.busy or self._slow.queue or self._slow.busy):
            return
        with self._lock:
            self._ensure_thread(self._slow)
            while True:
                overdue = self._ensure_thread(pool)
                if len(pool.busy) == overdue and (not pool.queue or overdue == self._limit):
                    break
                now = time.monotonic()
                left = (self._patience_s - task.seconds(now) for task in pool.busy)
                self._progress.wait(min((each for each in left if each > 0), default=self._patience_s))

    def raise_if_wedged(self) -> None:
        if len(self._quick.busy) + len(self._slow.busy) < self._max_stuck:
            return
        with self._lock:
            now, tasks = time.monotonic(), self._quick.busy + self._slow.busy
            stuck = sum(task.abandoned and task.seconds(now) > self._stuck_s for task in tasks)
        if stuck >= self._max_stuck:
            raise MaskThreadsWedged(f"{stuck} mask threads have been stuck for over {self._stuck_s:g} s")

    def wait_for_any(self, tasks: list[Task[T]], timeout_s: float) -> None:
        with self._lock:
            self._progress.wait_for(lambda: any(task.finished for task in tasks), timeout_s)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for pool in (self._quick, self._slow):
                pool.has_work.notify_all()

    def _running_longer(self, pool: _Pool[T], seconds: float) -> int:
        now = time.monotonic()
        return sum(task.seconds(now) > seconds for task in pool.busy)

    def _ensure_thread(self, pool: _Pool[T]) -> int:
        """Make sure that a thread serves the queue. Returns the number of overdue tasks."""
        overdue = self._running_longer(pool, self._patience_s)
        if pool.queue:
            if pool.threads < min(self._limit, overdue + self._concurrency):
                self._start_thread(pool)
                pool.threads += 1
            pool.has_work.notify()
        return overdue

    def _start_thread(self, pool: _Pool[T]) -> None:
        usual = threading.stack_size(2 * STACK_BYTES)  # A stack overflow in a grammar would end the process.
        try:
            # A daemon, because a stuck thread must not keep the process from ending.
            threading.Thread(target=self._serve, args=(pool,), name="mask", daemon=True).start()
        finally:
            threading.stack_size(usual)

    def _serve(self, pool: _Pool[T]) -> None:
        # macOS has no clock for another thread. The process's own clock counts more, but stops in a pause too.
        has_clock = hasattr(time, "pthread_getcpuclockid")
        clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else time.CLOCK_PROCESS_CPUTIME_ID
        while task := self._take(pool, clock):
            try:
                task.outcome = task.work()
            except Exception as error:  # noqa: BLE001 - It ends the request that the task belongs to.
                task.outcome = error
            task.cpu_used = task.cpu_seconds()
            with self._lock:
                task.finished = time.monotonic()
                pool.busy.remove(task)
                overdue = task.seconds(task.finished) > self._patience_s
                if overdue or not pool.queue:
                    self._progress.notify()
                if overdue:
                    pool.threads -= 1
                    self._ensure_thread(pool)
                    return

    def _take(self, pool: _Pool[T], clock: int) -> Task[T] | None:
        with self._lock:
            while not self._closed:
                if not pool.queue:
                    pool.has_work.wait()
                elif (task := pool.queue.popleft()).abandoned:
                    self._progress.notify()
                else:
                    task.cpu_clock, task.cpu_started = clock, time.clock_gettime(clock)
                    task.started, task.thread_id = time.monotonic(), threading.get_native_id()
                    pool.busy.append(task)
                    return task
            return None
