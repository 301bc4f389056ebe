"""Starts the followers, hands them each step, and ends this process when one of them is lost.

Nothing gentler will do: a thread that waits in a collective cannot be interrupted. The worker's requests are then
taken over, as after any death.
"""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection, wait

from torch import Tensor

from ....checkpoint import Checkpoint
from ..backend import Step
from ..options import ModelOptions
from ..packing import PackedBatch
from .group import Group
from .messages import REFUSED, STEPPED, StepWriter

log = logging.getLogger(__name__)

STEP_LIMIT_S = 120
_REFUSAL_GRACE_S = 10
_LOST, _REFUSED_TO_START = 1, 2


class _Follower:
    def __init__(self, rank: int, checkpoint: Checkpoint, options: ModelOptions, meeting_file: str) -> None:
        self.rank, self.steps_done = rank, 0
        ours, theirs = socket.socketpair()
        orders = {"checkpoint": checkpoint.as_json(), "options": asdict(options)}
        orders |= {"rank": rank, "meeting_file": meeting_file, "line": theirs.fileno()}  # type: ignore[dict-item]
        with theirs:
            # Its standard input stays open for just as long as we live.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.follower", json.dumps(orders)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self.line = Connection(ours.detach())


class Followers:
    def __init__(self, checkpoint: Checkpoint, ranks: Sequence[ModelOptions], group: Group, meeting_file: str) -> None:
        """`ranks` has the options of every rank, ours first."""
        self._group = group
        self._writer = StepWriter(ranks[0].max_num_seqs)
        self._steps_sent = 0
        self._closed = threading.Event()
        self._followers = [_Follower(rank, checkpoint, ranks[rank], meeting_file) for rank in range(1, len(ranks))]
        self._watcher = threading.Thread(target=self._watch, name="followers", daemon=True)
        self._watcher.start()

    def announce(self, batch: PackedBatch) -> None:
        message = self._writer.write(batch.rows)
        self._steps_sent += 1
        for follower in self._followers:
            follower.line.send_bytes(message)

    def close(self) -> None:
        self._closed.set()
        for follower in self._followers:
            with follower.process:
                follower.process.kill()
        self._watcher.join()
        for follower in self._followers:
            follower.line.close()
        self._group.leave()

    def _watch(self) -> None:
        lines = [follower.line for follower in self._followers]
        silent_s = 0  # Counted and not read from a clock, so that our own freezing is not held against them.
        while not self._closed.is_set():
            ready = wait(lines, timeout=1)
            for follower in self._followers:
                if follower.line in ready:
                    self._hear(follower)
            late = [follower for follower in self._followers if follower.steps_done < self._steps_sent]
            silent_s = silent_s + 1 if late and not ready else 0
            if silent_s > STEP_LIMIT_S:
                self._end(_LOST, f"tensor rank {late[0].rank} has not finished a step in {STEP_LIMIT_S} s")

    def _hear(self, follower: _Follower) -> None:
        try:
            message = follower.line.recv_bytes()
        except (EOFError, OSError):
            self._end(_LOST, f"tensor rank {follower.rank} has died")
            return
        kind, text = message[:1], f"tensor rank {follower.rank}: {message[1:].decode(errors='replace')}"
        if kind == STEPPED:
            follower.steps_done += 1
        elif kind == REFUSED:
            self._closed.wait(_REFUSAL_GRACE_S)  # Most likely we are about to refuse for the same reason.
            self._end(_REFUSED_TO_START, text)
        else:
            log.warning("%s", text)

    def _end(self, status: int, reason: str) -> None:
        if self._closed.is_set():
            return
        log.error("this worker ends, because %s", reason)
        for follower in self._followers:
            follower.process.kill()
        os._exit(status)


class SharedStep:
    """Our own share of a step, run while the followers run theirs."""

    def __init__(self, own: Step, followers: Followers) -> None:
        self._own, self.followers = own, followers

    def __call__(self, batch: PackedBatch) -> Tensor:
        try:
            self.followers.announce(batch)
            return self._own(batch)
        except Exception as error:
            # Not to be retried, even after a lack of memory: the others are part way through the step's collectives.
            raise RuntimeError("the tensor ranks are out of step") from error
