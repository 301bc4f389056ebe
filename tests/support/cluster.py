"""Stages as real processes that start in a moment, because they are forked from one that has done the imports."""

import gc
import multiprocessing
import os
import secrets
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial

import anyio
import coverage

from headrace.pipeline.config.settings import Settings
from headrace.schemas.errors import leaves_of

STAGES = ("admission", "compile", "decode", "detokenize")

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "headrace.pipeline.workers.runner",
        *(f"headrace.pipeline.workers.{module}" for module in ("admission", "compile", "decode.worker", "detokenize")),
        "headrace.pipeline.gateway.worker",
        "headrace.stages.decode.model",
        "transformers.models.llama.modeling_llama",
        "xgrammar",
        "pytest",
    ]
)


def _save_coverage_and_die(*_):
    coverage.Coverage.current().save()
    os.kill(os.getpid(), signal.SIGKILL)


def _run(stage, settings, load_model, prepare, keep_logs, ready):
    gc.freeze()  # A collection would copy every page of the inherited imports, and that takes half a second.
    from headrace.pipeline.observability.logging import configure_logging
    from headrace.pipeline.startup import start_up
    from headrace.pipeline.storage import cleaner
    from headrace.pipeline.workers.decode.worker import DecodeWorker
    from headrace.pipeline.workers.runner import run_stage

    os.setsid()
    signal.signal(signal.SIGUSR2, _save_coverage_and_die)
    os.dup2(ready.fileno(), sys.stdout.fileno())
    configure_logging(stage, settings.log_level, settings.log_format)
    if keep_logs:
        cleaner._GRACE_S = 3600
    if prepare:
        prepare()
    make_worker = partial(DecodeWorker, load_model=load_model) if load_model and stage == "decode" else None
    try:
        anyio.run(run_stage, stage, start_up(settings), make_worker)
    except Exception as error:
        cause = next(leaves_of(error))
        place = traceback.extract_tb(cause.__traceback__)[-1]
        print(f"{cause!r:.2000} at {place.filename}:{place.lineno}", flush=True)
        raise
    os._exit(0)


class Stage:
    def __init__(self, name, settings, load_model=None, prepare=None, keep_logs=False):
        self.name, self.ready_line = name, None
        self._output, theirs = _processes.Pipe(duplex=False)
        self._process = _processes.Process(target=_run, args=(name, settings, load_model, prepare, keep_logs, theirs))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def wait_ready(self):
        assert self._output.poll(120), f"{self.name} did not get ready"
        self.ready_line = os.read(self._output.fileno(), 4096).decode()
        assert self.ready_line.startswith("ready"), f"{self.name} exited while starting: {self.ready_line}"
        return self

    def cause_of_exit(self):
        """The exit status and what the stage wrote, which ends with the error if there was one."""
        rest = os.read(self._output.fileno(), 4096).decode(errors="replace") if self._output.poll() else ""
        return f"{self.name} has the exit status {self._process.exitcode}, and wrote: {self.ready_line or ''}{rest}"

    @property
    def alive(self):
        return self._process.is_alive()

    def send(self, number):
        os.kill(self.pid, number)

    def wait(self):
        self._process.join(60)
        return self._process.exitcode

    def kill(self):
        if coverage.Coverage.current() and self.alive:  # SIGKILL alone would lose what the stage has measured.
            self.send(signal.SIGUSR2)
            self._process.join(3)
        if self.alive:
            self._process.kill()
        self._process.join()
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


class Cluster:
    """A deployment under a prefix of its own.

    `load_model(startup)` replaces decode's model, and `prepare()` runs in a stage's process before it starts. Both
    must be importable, so define them in `support`. `keep_logs` is for a test that reads an ended request's log.
    """

    def __init__(self, url, model, *, load_model=None, keep_logs=False, **settings):
        self.url, self.prefix = url, settings.pop("prefix", f"t{secrets.token_hex(4)}")
        self.stages, self._load_model, self._keep_logs = [], load_model, keep_logs
        defaults = {"storage_size": "256MiB", "threads": 1, "log_level": "warning", "port": 0}
        self.settings = defaults | settings | {"nats_url": url, "prefix": self.prefix, "model": str(model)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stage in self.stages:
            stage.kill()

    def launch(self, name, *, load_model=None, prepare=None, **settings):
        """Start a stage without waiting for it."""
        settings = Settings(**self.settings | settings)
        self.stages.append(Stage(name, settings, load_model or self._load_model, prepare, self._keep_logs))
        return self.stages[-1]

    def start(self, name, **options):
        return self.launch(name, **options).wait_ready()

    def start_all(self, *names):
        """The named stages, or the four of the pipeline. Returns them by name."""
        return {stage.name: stage.wait_ready() for stage in [self.launch(name) for name in names or STAGES]}
