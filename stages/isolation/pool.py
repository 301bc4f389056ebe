"""Runs JSON jobs in the children of a forkserver, under limits on time and memory."""

import enum
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import anyio

from ...schemas.errors import SetupError
from .forkserver import COMMAND, OUT_OF_MEMORY, STATUS, TOO_LARGE, Operation
from .slots import FairSlots

log = logging.getLogger(__name__)

QUICK_S = 0.5
"""Each job's first attempt gets this long. A job that needs more restarts in a slow slot, so quick jobs do not wait."""
_SLOTS = 2
_MAX_SLOW_WAITING = 12
_QUICK_NICENESS = 2
_SLOW_NICENESS = 7
_SLOW_S = 60.0
_CHUNK_BYTES = 2**18


class WorkerFailure(enum.Enum):
    """Why a job has no answer. The first three are caused by the job itself, so a retry would fail too."""

    CPU = enum.auto()
    MEMORY = enum.auto()
    STACK = enum.auto()
    BUSY = enum.auto()
    CRASHED = enum.auto()


_CAUSES = {
    -signal.SIGPROF: WorkerFailure.CPU,
    -signal.SIGSEGV: WorkerFailure.STACK,
    -signal.SIGABRT: WorkerFailure.MEMORY,  # Rust aborts where an allocation fails.
    -TOO_LARGE: WorkerFailure.MEMORY,
    OUT_OF_MEMORY: WorkerFailure.MEMORY,
}


class Pool:
    """`module` is run as the forkserver, and must call `forkserver.serve`. `setup` is the JSON for its `prepare`.

    Each job gets a fresh child, unless `reuses_children`: that is for jobs that take far less time than a fork.
    """

    def __init__(
        self, module: str, setup: Any, *, cpu_s: float, memory_bytes: int, reuses_children: bool = False
    ) -> None:
        self._reuses_children = reuses_children
        self._module = module
        self._setup = json.dumps(setup).encode()
        self._cpu_s = cpu_s
        self._memory_bytes = memory_bytes
        self._quick = FairSlots(_SLOTS)
        self._slow = FairSlots(_SLOTS)
        self._forkserver: _Forkserver | None = None
        self._starting = anyio.Lock()

    async def start(self) -> None:
        if await self._live_forkserver() is None:
            raise SetupError("the grammar libraries failed to load; install headrace[server] again")

    async def stop(self) -> None:
        if self._forkserver:
            await self._forkserver.stop()

    async def run(self, job: Any, *, tenant: str, size: int) -> Any | WorkerFailure:
        async with self._quick.slot(tenant, size):
            outcome = await self._attempt(job, _QUICK_NICENESS, QUICK_S, reuse=self._reuses_children)
        if outcome is WorkerFailure.BUSY and self._slow.waiting(tenant) < _MAX_SLOW_WAITING:
            async with self._slow.slot(tenant, size):
                return await self._attempt(job, _SLOW_NICENESS, _SLOW_S, reuse=False)
        return outcome

    async def _live_forkserver(self) -> "_Forkserver | None":
        async with self._starting:
            if self._forkserver and self._forkserver.is_alive():
                return self._forkserver
            await self.stop()
            self._forkserver = await _Forkserver.start(self._module, self._setup, self._memory_bytes)
            return self._forkserver

    async def _attempt(self, job: Any, niceness: int, wall_s: float, *, reuse: bool) -> Any | WorkerFailure:
        payload = json.dumps({"job": job, "niceness": niceness, "cpu_s": self._cpu_s}).encode() + b"\n"
        try:
            if reuse and (forkserver := self._forkserver) and forkserver.idle:
                outcome = await forkserver.run(forkserver.idle.pop(), payload, wall_s, keep=True)
                # The child may have exited or been harmed before this job, so only a fresh one can blame the job.
                if outcome is WorkerFailure.BUSY or not isinstance(outcome, WorkerFailure):
                    return outcome
            if (forkserver := await self._live_forkserver()) is None:
                return WorkerFailure.CRASHED
            return await forkserver.run(forkserver.fork(), payload, wall_s, keep=reuse)
        except OSError:
            log.warning("could not reach a child of %s", self._module, exc_info=True)
            return WorkerFailure.CRASHED


class _Child(NamedTuple):
    id: int
    channel: socket.socket


class _Forkserver:
    def __init__(self, process: subprocess.Popen[bytes], control: socket.socket) -> None:
        self._process = process
        self._control = control
        self._collecting = anyio.Lock()
        self._child_ids = count()
        self.idle: list[_Child] = []
        """At most one for each slot."""

    @classmethod
    async def start(cls, module: str, setup: bytes, memory_bytes: int) -> "_Forkserver | None":
        ours, theirs = _socket_pair()
        with theirs:
            forkserver = cls(_spawn(module, setup, memory_bytes, theirs), ours)
        is_ready = False
        try:
            with suppress(OSError):
                is_ready = bool(await _receive(ours, STATUS.size))
        finally:
            if not is_ready:
                await forkserver.stop()
        return forkserver if is_ready else None

    def is_alive(self) -> bool:
        try:
            return self._control.recv(1, socket.MSG_PEEK) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def stop(self) -> None:
        while self.idle:
            self.idle.pop().channel.close()
        with anyio.CancelScope(shield=True):
            if self._process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
                    os.killpg(self._process.pid, signal.SIGKILL)
                await anyio.to_thread.run_sync(self._process.wait)
            async with self._collecting:
                self._control.close()

    def fork(self) -> _Child:
        ours, theirs = _socket_pair()
        with theirs:
            child = _Child(next(self._child_ids), ours)
            # The slots allow only a few unread commands, so the socket's buffer never fills and this can't block.
            socket.send_fds(self._control, [COMMAND.pack(Operation.START, child.id)], [theirs.fileno()])
        return child

    async def run(self, child: _Child, payload: bytes, wall_s: float, *, keep: bool) -> Any | WorkerFailure:
        """With `keep`, a child that has answered becomes idle. Any other is killed."""
        is_running, has_answered = True, False
        try:
            with anyio.move_on_after(wall_s) as deadline:
                answer = await _exchange(child.channel, payload)
                is_running = has_answered = answer.endswith(b"\n")
        finally:
            if keep and has_answered:
                self.idle.append(child)
            else:
                child.channel.close()
                if is_running:
                    with suppress(OSError):
                        self._control.send(COMMAND.pack(Operation.KILL, child.id))
        if not self.is_alive():
            await self.stop()  # The forkserver died, so kill the children that it left behind.
            return WorkerFailure.CRASHED
        if deadline.cancelled_caught:
            return WorkerFailure.BUSY
        return json.loads(answer) if is_running else await self._exit_cause(child.id)

    async def _exit_cause(self, child_id: int) -> WorkerFailure:
        with anyio.CancelScope(shield=True):
            async with self._collecting:
                self._control.send(COMMAND.pack(Operation.COLLECT, child_id))
                reply = await _receive(self._control, STATUS.size)
        status = STATUS.unpack(reply)[0] if reply else 0
        if status and status not in _CAUSES:
            log.warning("a child ended with status %s", status)
        return _CAUSES.get(status, WorkerFailure.CRASHED)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    return ours, theirs


async def _receive(channel: socket.socket, size: int) -> bytes:
    await anyio.wait_readable(channel)
    return channel.recv(size)


async def _exchange(channel: socket.socket, payload: bytes) -> bytes:
    """Send the job and return the child's answer. If the answer has no final newline, the child died."""
    answer = bytearray()
    with suppress(OSError):
        unsent = memoryview(payload)
        while unsent:
            try:
                unsent = unsent[channel.send(unsent) :]
            except BlockingIOError:
                await anyio.wait_writable(channel)
        while not answer.endswith(b"\n") and (chunk := await _receive(channel, _CHUNK_BYTES)):
            answer += chunk
    return bytes(answer)


def _spawn(module: str, setup: bytes, memory_bytes: int, control: socket.socket) -> subprocess.Popen[bytes]:
    # Forking is unsafe in a process with threads, so keep the math libraries from starting any.
    single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")
    with tempfile.TemporaryFile() as file:
        file.write(setup)
        file.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(control.fileno()), str(memory_bytes)],
            stdin=file,
            stdout=subprocess.DEVNULL,
            pass_fds=[control.fileno()],
            env=os.environ | single | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,  # In its own group, Ctrl-C does not reach it, and one signal kills it and its children.
        )
