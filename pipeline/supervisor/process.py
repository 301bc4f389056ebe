"""Child processes that never outlive their supervisor, and listening sockets."""

import ctypes
import errno
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import anyio

from ...schemas.errors import SetupError

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.02


class Child:
    """A process in its own session, so that Ctrl-C reaches only the supervisor, which stops children in order."""

    def __init__(
        self, command: Sequence[str], *, environment: Mapping[str, str] | None = None, stderr: IO[bytes] | None = None
    ) -> None:
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
            # The kernel then stops the child even if the supervisor gets SIGKILL.
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
        )
        self.pid = self._process.pid
        self._unread = b""

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def line(self) -> str | None:
        """The next line of its standard output, or None at the end."""
        output = self._process.stdout
        assert output is not None
        while b"\n" not in self._unread:
            await anyio.wait_readable(output)
            if not (chunk := os.read(output.fileno(), 65536)):
                return None
            self._unread = self._unread[-65536:] + chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")

    async def wait(self) -> int:
        """Returns the exit status. It waits for the output to close first, which needs no polling."""
        while await self.line() is not None:
            pass
        while (status := self._process.poll()) is None:  # noqa: ASYNC110
            await anyio.sleep(_POLL_S)
        return status

    async def stop(self, grace_s: float = 8) -> None:
        """Ask it to exit, and then kill whatever is left of it and of its own children."""
        with anyio.move_on_after(grace_s, shield=True):
            self._process.terminate()
            while self.running:  # noqa: ASYNC110
                await anyio.sleep(_POLL_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdout is not None
        self._process.stdout.close()


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket. Port 0 picks a free one. Raises `SetupError`, which names `flag`."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, flag, error) from None


def cannot_listen(host: str, port: int, flag: str, error: OSError | UnicodeError) -> SetupError:
    if isinstance(error, socket.gaierror | UnicodeError) or error.errno == errno.EADDRNOTAVAIL:
        return SetupError(f"cannot listen on {host} (it is no address of this machine); choose another --host")
    return SetupError(
        f"cannot listen on {host}:{port} ({os.strerror(error.errno or 0).lower()}); choose another {flag}"
    )


def free_port(host: str, port: int, flag: str) -> int:
    """The port itself if it is free; for 0, any that is."""
    with listen(host, port, flag) as probe:
        return int(probe.getsockname()[1])
