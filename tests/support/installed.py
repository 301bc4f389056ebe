"""The installed `headrace` command, run as an operator would."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

HEADRACE = str(Path(sys.executable).with_name("headrace"))


def _environment(extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")} | (extra or {})


def run(*arguments, env=None, cwd=None):
    command = [HEADRACE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=_environment(env), cwd=cwd)


@contextmanager
def started(*arguments, env=None, cwd=None):
    command = [HEADRACE, *map(str, arguments)]
    options = {"env": _environment(env), "cwd": cwd, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


@contextmanager
def in_the_background(command, **options):
    """Another program, which is killed afterwards."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_ready(process):
    """Its `ready` line is then its attribute `ready`."""
    process.ready = process.stdout.readline()
    assert process.ready.startswith("ready"), f"exited with {process.wait()}"
    return process


@contextmanager
def running(*arguments, **options):
    with started(*arguments, **options) as process:
        yield wait_ready(process)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def survivors(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]
