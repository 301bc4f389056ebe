"""Runs one stage in this process, from joining the deployment to draining."""

import gc
import importlib
import logging
import secrets
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import SetupError
from ..broker.background import keep_running
from ..broker.connection import Connection, Unavailable, connect
from ..broker.layout import Streams
from ..broker.timers import Timers
from ..config.deployment import GatewayView, StageView
from ..observability.health import serve_health_and_metrics
from ..observability.metrics import HELD, export_for
from ..observability.tracing import Spans
from ..requests.log import RequestLog
from ..startup import Startup
from .base import Context, Worker
from .control import ControlService
from .probes import Probes
from .watchdog import Watchdog

log = logging.getLogger(__name__)

# Workers are named as text, so that a process imports only its own stage's libraries.
_WORKERS = {
    "admission": (".admission", "AdmissionWorker"),
    "compile": (".compile", "CompileWorker"),
    "decode": (".decode.worker", "DecodeWorker"),
    "detokenize": (".detokenize", "DetokenizeWorker"),
    "gateway": ("..gateway.worker", "GatewayWorker"),
}
_DRAIN_S = 3.0
_RECORD_CHECK_INTERVAL_S = 10.0
# More than a thousand streams have in flight. At Python's default of 700, the collector walks those objects repeatedly.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


async def run_stage(stage: str, startup: Startup, make_worker: Callable[..., Worker] | None = None) -> None:
    """Serve until SIGTERM or SIGINT."""
    if stage == "gateway":
        startup = replace(startup, settings=startup.settings.for_gateway())
    make_worker = _load(stage, startup, make_worker)
    stop = anyio.Event()

    async def stop_on_signal(task_status: TaskStatus[None]) -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            task_status.started()
            async for _ in signals:
                stop.set()

    async with anyio.create_task_group() as tasks:
        # Until the receiver is open, Ctrl-C is a single asyncio cancellation, which an attempt to connect can swallow.
        await tasks.start(stop_on_signal)
        await _serve(stage, startup, stop, make_worker)
        tasks.cancel_scope.cancel()


def _load(stage: str, startup: Startup, make_worker: Callable[..., Worker] | None) -> Callable[..., Worker]:
    """The blocking part of a start. SIGTERM still has its default action here, and ends the process at once."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # First, because it speeds up importing torch too.
    if stage != "gateway":
        _ = startup.deployment, startup.max_model_len  # A faulty model is reported before any socket opens.
    if stage in ("admission", "compile", "decode"):
        startup.checkpoint.vocabulary.encode("")  # Builds a GGUF file's tokenizer, so that no request waits for it.
    if make_worker is None:
        module, kind = _WORKERS[stage]
        make_worker = getattr(importlib.import_module(module, __package__), kind)
    return make_worker


async def _serve(stage: str, startup: Startup, stop: anyio.Event, make_worker: Callable[..., Worker]) -> None:
    settings, name = startup.settings, f"{stage}-{secrets.token_hex(4)}"
    export_for(stage)
    spans = Spans(stage)
    connection: Connection | None = None
    worker: Worker | None = None
    watchdog = Watchdog(settings.step_timeout)
    probes = Probes(watchdog)

    async def work(streams: Streams) -> None:
        nonlocal worker
        deployment = GatewayView(streams, startup) if stage == "gateway" else StageView(streams, startup)
        await deployment.join()
        context = await _context(name, startup, streams, spans)
        worker = started = make_worker(context, deployment) if stage == "gateway" else make_worker(context)
        HELD.labels(stage).set_function(lambda: started.held)
        detail = await tasks.start(started.serve)
        await tasks.start(ControlService(started, stage, deployment).serve)
        with suppress(Unavailable):
            await streams.connection.flush()
        gc.freeze()  # Start-up's objects live for ever, and walking them would slow every collection.
        tasks.start_soon(watchdog.serve, started.stall)
        probes.worker = started
        print(f"ready: {stage} {detail}".strip(), flush=True)
        await keep_running(partial(_check_until_closed, streams, deployment, started), "checking the deployment")
        raise SetupError("the broker closed the connection for good; check its log and our credentials")

    async def stop_connecting() -> None:
        await stop.wait()
        if connection is None:
            connecting.cancel_scope.cancel()

    if settings.metrics_port is not None:
        serve_health_and_metrics(
            settings.host, settings.metrics_port, why_not_ready=probes.why_not_ready, why_not_live=probes.why_not_live
        )
    async with anyio.create_task_group() as connecting:
        connecting.start_soon(stop_connecting)
        async with (
            connect(settings.auth, settings.subjects, name=name, wait_s=settings.nats_wait) as connection,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(work, Streams(connection, settings.when_full))
            await stop.wait()
            if worker:
                worker.draining = True
                with anyio.move_on_after(_DRAIN_S):
                    await worker.drain()
            tasks.cancel_scope.cancel()
    spans.close()


async def _check_until_closed(streams: Streams, deployment: StageView | GatewayView, worker: Worker) -> None:
    while not streams.connection.closed.is_set():
        with anyio.move_on_after(_RECORD_CHECK_INTERVAL_S):
            await deployment.check(worker.weights)
            await streams.use()  # Any stage may be asked for the status, whose forecast needs a history.
            await streams.connection.closed.wait()


async def _context(name: str, startup: Startup, streams: Streams, spans: Spans) -> Context:
    events_s = await streams.retention_s("out")
    log_s = min(await streams.retention_s("tokens"), await streams.retention_s("jobs"))
    return Context(
        startup=startup,
        streams=streams,
        request_log=RequestLog(
            streams,
            model=startup.settings.model_name,
            events_retention_s=events_s,
            log_retention_s=log_s,
        ),
        timers=Timers(streams.timers),
        spans=spans,
        name=name,
        timeout_limit_s=startup.settings.timeout_limit_s(min(events_s, log_s)),
    )
