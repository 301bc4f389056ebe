"""A nats-server of our own, on loopback, for `up` and `demo`."""

import fcntl
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio

from ...schemas.errors import SetupError
from .process import Child, free_port

_HOST = "127.0.0.1"
# The streams have their own limits. The server's default, a share of the free disk, could refuse to create them.
_MAX_FILE_STORE = 2**50


def find_server() -> str:
    # Debian puts it in /usr/sbin, and `make` beside this Python.
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", str(Path(sys.executable).parent)])
    if found := shutil.which("nats-server", path=places):
        return found
    raise SetupError(
        "nats-server was not found; install it (apt install nats-server, or brew install nats-server), "
        "or name a running broker with --nats-url"
    )


class PrivateBroker:
    def __init__(self, program: str, port: int, folder: Path) -> None:
        self._program, self._port, self._folder = program, port, folder
        self.url = f"nats://{_HOST}:{port}"

    async def start(self) -> Child:
        """Returns once it accepts connections."""
        config, log = self._folder / "nats-server.conf", self._folder / "nats-server.log"
        options = {
            "listen": f"{_HOST}:{self._port}",
            "log_file": str(log),
            "logfile_size_limit": 16 * 2**20,
            "jetstream": {"store_dir": str(self._folder), "max_file_store": _MAX_FILE_STORE},
        }
        config.write_text(json.dumps(options, indent=2, ensure_ascii=False))
        child = Child([self._program, "-c", str(config)])
        try:
            while child.running:
                try:
                    async with await anyio.connect_tcp(_HOST, self._port):
                        return child
                except OSError:
                    await anyio.sleep(0.02)
            last_line = log.read_text(errors="replace").splitlines()[-1:] if log.exists() else []
            raise SetupError(" ".join(["nats-server did not start:", *last_line]))
        except BaseException:
            await child.stop()
            raise


@contextmanager
def private_broker(port: int, data_dir: Path | None) -> Iterator[PrivateBroker]:
    """Reserves the folder, which without `data_dir` is a temporary one. The server is not started yet."""
    program, port = find_server(), free_port(_HOST, port, "--nats-port")
    with ExitStack() as stack:
        folder = (data_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")))).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Two servers on one folder would corrupt it.
            fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"--data-dir {folder} is in use by another cluster") from None
        except OSError as error:
            raise SetupError(f"cannot write to --data-dir {folder}: {error.strerror}") from None
        yield PrivateBroker(program, port, folder.resolve())
