"""A process that loads the libraries once, and forks a fresh child for each job.

A fork costs milliseconds, so no child outlives its job and none can harm the next. The nursery runs no job itself.
It ends when its control socket closes, which also happens when its parent is killed, and takes its children along.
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
"""An operation and a job's ticket."""
STATUS = struct.Struct("!i")
OUT_OF_MEMORY = 3
TOO_LARGE = signal.SIGUSR1
KERNEL_LIMITS_MEMORY = sys.platform == "linux"
"""macOS accepts the limit and ignores it, so there the nursery weighs its children."""
STACK_BYTES = 32 * 2**20
"""The grammar libraries recurse along chains of rules. Decode gives them more, so what passed here is safe there."""
_RECURSION_LIMIT = 4000
_ROUND_INTERVAL_S = 0.05


class Operation(enum.IntEnum):
    START = 1
    """Comes with the socket on which the child reads its job and writes its answer."""
    KILL = 2
    COLLECT = 3
    """For a child that has closed its socket. Answered with a `STATUS`."""


def serve(prepare: Callable[[Any], Handler]) -> NoReturn:
    """`prepare` gets the set-up value from standard input, and returns what runs each job."""
    control, memory_bytes = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    sys.setrecursionlimit(_RECURSION_LIMIT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # The system allows only a smaller one.
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
    # The parent decides when its work ends: it may be draining.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    handler = prepare(json.load(sys.stdin))
    gc.freeze()  # Otherwise each child's collector would copy the pages that they share.
    with suppress(ConnectionError):
        control.sendall(STATUS.pack(0))
        _obey(control, handler, memory_bytes)
    os.killpg(os.getpid(), signal.SIGKILL)
    sys.exit()


def _obey(control: socket.socket, handler: Handler, memory_bytes: int) -> None:
    # A child is reaped only when the parent is done with it, so a kill cannot hit a reused process id.
    running: dict[int, int] = {}
    dying: list[int] = []
    while True:
        dying = [pid for pid in dying if os.waitpid(pid, os.WNOHANG)[0] == 0]
        weighed = [] if KERNEL_LIMITS_MEMORY else list(running.values())
        for pid in weighed:
            _stop_if_too_large(pid, memory_bytes)
        if not select.select([control], [], [], _ROUND_INTERVAL_S if dying or weighed else None)[0]:
            continue
        command, descriptors, _, _ = socket.recv_fds(control, COMMAND.size, 1)
        if not command:
            return
        operation, ticket = COMMAND.unpack(command)
        if operation == Operation.START:
            with socket.socket(fileno=descriptors[0]) as channel:
                running[ticket] = os.fork()
                if running[ticket] == 0:
                    control.close()
                    _run(channel, handler, memory_bytes)
        elif operation == Operation.KILL:
            dying.append(running.pop(ticket))
            os.kill(dying[-1], signal.SIGKILL)
        else:
            control.sendall(STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(running.pop(ticket), 0)[1])))


def _run(channel: socket.socket, handler: Handler, memory_bytes: int) -> NoReturn:
    status = 1
    try:
        # The libraries print warnings that quote the user's text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        channel.setblocking(True)
        order = json.load(channel.makefile("rb"))
        os.nice(order["niceness"])
        if KERNEL_LIMITS_MEMORY:
            _limit_memory(memory_bytes)
        signal.setitimer(signal.ITIMER_PROF, order["cpu_s"])  # The kernel ends the process, wherever it is.
        channel.sendall(json.dumps(handler(order["job"])).encode() + b"\n")
        status = 0
    except MemoryError:
        status = OUT_OF_MEMORY
    finally:
        os._exit(status)


def _limit_memory(extra_bytes: int) -> None:
    limit = psutil.Process().memory_info().vms + extra_bytes
    with suppress(ValueError):  # The operator has set a lower one.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _stop_if_too_large(pid: int, extra_bytes: int) -> None:
    with suppress(psutil.Error):  # It has ended.
        if psutil.Process(pid).memory_info().rss > psutil.Process().memory_info().rss + extra_bytes:
            os.kill(pid, TOO_LARGE)
