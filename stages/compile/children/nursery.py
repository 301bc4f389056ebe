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
from pathlib import Path
from typing import Any, NoReturn

Handler = Callable[[Any], Any]

COMMAND = struct.Struct("!BQ")
"""An operation and a job's ticket."""
STATUS = struct.Struct("!i")
OUT_OF_MEMORY = 3
_RECURSION_LIMIT = 4000
_REAP_INTERVAL_S = 0.2


class Operation(enum.IntEnum):
    START = 1
    """Comes with the socket on which the child reads its job and writes its answer."""
    KILL = 2
    COLLECT = 3
    """For a child that has closed its socket. Answered with a `STATUS`."""


def serve(prepare: Callable[[Any], Handler]) -> NoReturn:
    """`prepare` gets the set-up value from standard input, and returns what runs each job."""
    control = socket.socket(fileno=int(sys.argv[1]))
    sys.setrecursionlimit(_RECURSION_LIMIT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The parent decides when its work ends: it may be draining.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    handler = prepare(json.load(sys.stdin))
    gc.freeze()  # Otherwise each child's collector would copy the pages that they share.
    with suppress(ConnectionError):
        control.sendall(STATUS.pack(0))
        _obey(control, handler)
    os.killpg(os.getpid(), signal.SIGKILL)
    sys.exit()


def _obey(control: socket.socket, handler: Handler) -> None:
    # A child is reaped only when the parent is done with it, so a kill cannot hit a reused process id.
    running: dict[int, int] = {}
    dying: list[int] = []
    while True:
        dying = [pid for pid in dying if os.waitpid(pid, os.WNOHANG)[0] == 0]
        if not select.select([control], [], [], _REAP_INTERVAL_S if dying else None)[0]:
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
                    _run(channel, handler)
        elif operation == Operation.KILL:
            dying.append(running.pop(ticket))
            os.kill(dying[-1], signal.SIGKILL)
        else:
            control.sendall(STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(running.pop(ticket), 0)[1])))


def _run(channel: socket.socket, handler: Handler) -> NoReturn:
    status = 1
    try:
        # The libraries print warnings that quote the user's text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        channel.setblocking(True)
        order = json.load(channel.makefile("rb"))
        os.nice(order["niceness"])
        _limit_memory(order["memory_bytes"])
        signal.setitimer(signal.ITIMER_PROF, order["cpu_s"])  # The kernel ends the process, wherever it is.
        channel.sendall(json.dumps(handler(order["job"])).encode() + b"\n")
        status = 0
    except MemoryError:
        status = OUT_OF_MEMORY
    finally:
        os._exit(status)


def _limit_memory(extra_bytes: int) -> None:
    if sys.platform == "linux":  # macOS does not enforce this limit.
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + extra_bytes
        with suppress(ValueError):  # The operator has set a lower one.
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
