"""A follower's process: loads its share of the model, then runs each step that the leader sends."""

import json
import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from .....schemas.errors import SetupError
from ....checkpoint import Checkpoint
from ..load import choose_backend, load_share
from ..options import ModelOptions
from .group import Group
from .messages import REFUSED, STEPPED, WARNING, StepReader

log = logging.getLogger(__name__)


class _ToLeader(logging.Handler):
    """Sends log records to the leader, so that they appear in the worker's log and in its format."""

    def __init__(self, line: Connection) -> None:
        super().__init__(logging.WARNING)
        self._line = line

    def emit(self, record: logging.LogRecord) -> None:
        self._line.send_bytes(WARNING + self.format(record).encode(errors="replace"))


def _end_with_the_leader() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _follow(orders: dict[str, Any], line: Connection) -> None:
    checkpoint, options = Checkpoint.from_json(orders["checkpoint"]), ModelOptions(**orders["options"])
    backend = choose_backend(checkpoint, options)
    group = Group(orders["rank"], options.tensor_parallel_size, backend.device)
    group.join(orders["meeting_file"])
    model, reader = load_share(checkpoint, backend, options, group), StepReader()
    while True:
        model.forward(reader.read(line.recv_bytes()))  # Between steps it sleeps here, outside any collective.
        backend.wait()
        line.send_bytes(STEPPED)


def main() -> None:
    # A signal to the whole process group is for the leader, which needs us while it hands its requests over.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    lifeline = threading.Thread(target=_end_with_the_leader, daemon=True)
    lifeline.start()
    orders = json.loads(sys.argv[1])
    line = Connection(orders["line"])
    logging.getLogger().addHandler(_ToLeader(line))
    try:
        _follow(orders, line)
    except SetupError as error:
        line.send_bytes(REFUSED + str(error).encode(errors="replace"))
        lifeline.join()
    except Exception:
        log.exception("failed")
    finally:
        os._exit(1)  # An orderly exit would wait for peers.


if __name__ == "__main__":
    main()
