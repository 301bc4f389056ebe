"""Runs the client commands: in this process where that will do, as it is ten times quicker."""

import io
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

from headrace.pipeline.cli import main

HEADRACE = [sys.executable, "-P", "-m", "headrace"]


@dataclass
class Ran:
    status: int
    out: str
    err: str


class _Pipe(io.TextIOWrapper):
    def __init__(self, data=b"", terminal=False):
        super().__init__(io.BytesIO(data), encoding="utf-8", newline="")
        self.buffer.name, self._terminal = "<stdin>", terminal

    def isatty(self):
        return self._terminal

    def text(self):
        self.flush()
        return self.buffer.getvalue().decode()


def environment_for(cluster):
    return os.environ | {"HEADRACE_NATS_URL": cluster.url, "HEADRACE_PREFIX": cluster.prefix}


def run(cluster, *arguments, stdin=b"", terminal=False):
    out, err = _Pipe(terminal=terminal), _Pipe(terminal=terminal)
    with (
        mock.patch.dict(os.environ, environment_for(cluster)),
        mock.patch.multiple(sys, argv=["headrace", *map(str, arguments)], stdin=_Pipe(stdin, terminal)),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Ran(exit.code or 0, out.text(), err.text())
    raise AssertionError("main did not exit")


@contextmanager
def started(cluster, *command, **options):
    """A process of its own, killed on leaving."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment_for(cluster), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()
