"""A process that loads the libraries once, and forks a child whenever its parent wants a fresh one.

A child answers jobs, one line of JSON each, until it is killed or has grown. The forkserver runs no job itself. When
its control socket closes, as it does if the parent is killed, it kills its children and exits.
"""

import enum
import gc
import json
import os
import resource
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil

Handler = Callable[[Any], Any]

COMMAND = struct.Struct("!BQ")
"""An `Operation` and a child's id."""
STATUS = struct.Struct("!i")
OUT_OF_MEMORY = 3
TOO_LARGE = signal.SIGUSR1
KERNEL_LIMITS_MEMORY = sys.platform == "linux"
"""macOS accepts a memory limit and ignores it, so there the forkserver polls each child's resident size."""
STACK_BYTES = 32 * 2**20
"""The grammar libraries recurse along chains of rules. Decode's stack is larger, so what passes here is safe there."""
_RECURSION_LIMIT = 4000
_POLL_INTERVAL_S = 0.05
_GROWTH_TO_EXIT_BYTES = 32 * 2**20


class Operation(enum.IntEnum):
    START = 1
    """Fork a child. The command carries the socket on which the child reads its jobs and writes its answers."""
    KILL = 2
    COLLECT = 3
    """Reap a child that has closed its socket, and reply with its exit `STATUS`."""


def serve(prepare: Callable[[Any], Handler]) -> NoReturn:
    """Run as a forkserver. `prepare` gets the JSON on standard input, and returns the function that runs a job."""
    control, memory_bytes = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    sys.setrecursionlimit(_RECURSION_LIMIT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # The system may allow only a smaller stack.
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
    # The parent may still need this process while it drains, so only the closing of the socket ends it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    handler = prepare(json.load(sys.stdin))
    gc.freeze()  # Otherwise garbage collection in a child would write to the shared pages, and so copy them.
    with suppress(ConnectionError):
        control.sendall(STATUS.pack(0))
        _serve_commands(control, handler, memory_bytes)
    os.killpg(os.getpid(), signal.SIGKILL)
    sys.exit()


def _serve_commands(control: socket.socket, handler: Handler, memory_bytes: int) -> None:
    # Invariant: a child is reaped only after the parent's KILL or COLLECT, so a kill never hits a reused process id.
    running: dict[int, int] = {}
    dying: list[int] = []
    while True:
        dying = [pid for pid in dying if os.waitpid(pid, os.WNOHANG)[0] == 0]
        polled = [] if KERNEL_LIMITS_MEMORY else list(running.values())
        for pid in polled:
            _stop_if_too_large(pid, memory_bytes)
        if not select.select([control], [], [], _POLL_INTERVAL_S if dying or polled else None)[0]:
            continue
        command, descriptors, _, _ = socket.recv_fds(control, COMMAND.size, 1)
        if not command:
            return
        operation, child_id = COMMAND.unpack(command)
        if operation == Operation.START:
            with socket.socket(fileno=descriptors[0]) as channel:
                running[child_id] = os.fork()
                if running[child_id] == 0:
                    control.close()
                    _run(channel, handler, memory_bytes)
        elif operation == Operation.KILL:
            dying.append(running.pop(child_id))
            os.kill(dying[-1], signal.SIGKILL)
        else:
            control.sendall(STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(running.pop(child_id), 0)[1])))


def _run(channel: socket.socket, handler: Handler, memory_bytes: int) -> NoReturn:
    status = 1
    try:
        # The libraries print warnings that quote the user's text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        channel.setblocking(True)
        process, largest_bytes = psutil.Process(), 0
        for line in channel.makefile("rb"):
            payload = json.loads(line)
            if not largest_bytes:
                largest_bytes = process.memory_info().rss + _GROWTH_TO_EXIT_BYTES
                os.nice(payload["niceness"])
                if KERNEL_LIMITS_MEMORY:
                    _limit_memory(memory_bytes)
            signal.setitimer(signal.ITIMER_PROF, payload["cpu_s"])  # SIGPROF kills the child even inside native code.
            channel.sendall(json.dumps(handler(payload["job"])).encode() + b"\n")
            if process.memory_info().rss > largest_bytes:
                break
        status = 0
    except MemoryError:
        status = OUT_OF_MEMORY
    finally:
        os._exit(status)


def _limit_memory(extra_bytes: int) -> None:
    limit = psutil.Process().memory_info().vms + extra_bytes
    with suppress(ValueError):  # The operator may have set a lower limit.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _stop_if_too_large(pid: int, extra_bytes: int) -> None:
    with suppress(psutil.Error):  # The child may have ended.
        if psutil.Process(pid).memory_info().rss > psutil.Process().memory_info().rss + extra_bytes:
            os.kill(pid, TOO_LARGE)
