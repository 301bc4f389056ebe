"""Runs the engine on its own thread, so that the model never waits for the broker and never delays a lease renewal.

Invariant: only that thread touches the engine. Commands reach it in order, between steps.
"""

import asyncio
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio
from anyio.abc import TaskStatus

from ....schemas.job import Job
from ....stages.decode.engine import Engine, Load, Update
from ....stages.decode.progress import LAYERS_RUN
from ....stages.decode.scheduling.priority import Group

# The event loop and the engine each wait this long for the interpreter lock after every system call or kernel. At
# Python's 5 ms, a busy engine delays the writing of tokens by tens of milliseconds.
_SWITCH_INTERVAL_S = 0.0005

_Command = Callable[[Engine], None] | None


class EngineThread:
    def __init__(self, build: Callable[[], Engine], on_updates: Callable[[list[Update]], None]) -> None:
        """`build` runs on the thread, and `on_updates` on the event loop."""
        self._build, self._on_updates = build, on_updates
        # Bounded by the worker's capacity: two commands for each request that it holds.
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._error: BaseException | None = None
        self.load = Load(0, 0, 0, 0)
        self._is_idle, self._advances = True, 0

    def progress(self) -> int | None:
        """A number that grows with every layer, step and command. None while the engine has nothing to do."""
        return None if self._is_idle else self._advances + LAYERS_RUN.value

    def add(self, key: str, job: Job, tokens: Sequence[int], group: Group, closed_at: int | None) -> None:
        self._commands.put(lambda engine: engine.add(key, job, tokens, group, closed_at))

    def remove(self, key: str) -> None:
        self._commands.put(lambda engine: engine.remove(key))

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        """Run until cancelled, or raise what the engine raised."""
        loop, built, stopped = asyncio.get_running_loop(), anyio.Event(), anyio.Event()

        def run() -> None:
            try:
                self._step_forever(loop, built)
            except BaseException as error:  # noqa: BLE001 - raised again on the event loop.
                self._error = error
            with suppress(RuntimeError):  # The loop may be gone.
                loop.call_soon_threadsafe(built.set)
                loop.call_soon_threadsafe(stopped.set)

        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        threading.Thread(target=run, name="engine", daemon=True).start()
        try:
            await built.wait()
            if self._error is None:
                task_status.started()
            await stopped.wait()
        finally:
            self._commands.put(None)
        assert self._error is not None
        raise self._error

    def _step_forever(self, loop: asyncio.AbstractEventLoop, built: anyio.Event) -> None:
        engine = self._build()
        self.load = engine.load()
        loop.call_soon_threadsafe(built.set)
        while True:
            while engine.idle or not self._commands.empty():
                self.load = engine.load()
                self._is_idle = True
                command = self._commands.get()
                self._is_idle, self._advances = False, self._advances + 1
                if command is None:
                    engine.close()
                    return
                command(engine)
            steps, updates = engine.totals.steps, engine.step()
            # A wait for masks has its own limits. Any other step that runs nothing is no progress.
            self._advances += bool(updates) or engine.totals.steps > steps or engine.waits_for_masks
            self.load = engine.load()
            if updates:
                loop.call_soon_threadsafe(self._on_updates, updates)
