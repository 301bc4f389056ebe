"""The whole cluster on one machine: each stage a process, restarted when it dies."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskStatus
from pydantic import SecretStr

from ...schemas.errors import SetupError
from ...schemas.status import Weights
from ...stages.decode.device.placement import share_machine
from ..broker.connection import connect
from ..broker.layout import Streams
from ..config.deployment import check_record, join
from ..config.settings import Settings
from ..startup import Startup
from .nats_server import private_broker
from .process import Child, free_port

log = logging.getLogger(__name__)

_SETUP_ERROR_STATUS = 2
_STEADY_AFTER_S = 10.0
_LONGEST_PAUSE_S = 15.0


@asynccontextmanager
async def supervised_broker(settings: Settings) -> AsyncIterator[Settings]:
    """Yields settings that name a broker. Without --nats-url, a private one runs until the block ends."""
    if settings.nats_url:
        yield settings
        return
    # Shielded, so that the broker outlives the stages and they can drain.
    lifetime = anyio.CancelScope(shield=True)

    async def run(start: Callable[[], Awaitable[Child]], *, task_status: TaskStatus[None]) -> None:
        with lifetime:
            await _supervise("nats-server", start, task_status=task_status)

    with private_broker(settings.nats_port, settings.data_dir) as broker:
        async with anyio.create_task_group() as tasks:
            try:
                await tasks.start(run, broker.start)
                yield settings.model_copy(update={"nats_url": SecretStr(broker.url)})
            finally:
                lifetime.cancel()


@asynccontextmanager
async def cluster(startup: Startup, *, gateway: bool) -> AsyncIterator[Settings]:
    """Yields once every stage is ready, with the addresses that were chosen in the settings."""
    settings, topology = startup.settings, startup.topology
    if topology.rank is not None or len(topology.ranks) != topology.data_parallel_size:
        raise SetupError("`up` starts every rank; for some of them, run `headrace stage decode --data-parallel-rank N`")
    if gateway:
        settings = settings.model_copy(update={"port": free_port(settings.host, settings.port, "--port")})
    async with supervised_broker(settings) as settings:
        weights = await anyio.to_thread.run_sync(_read_model, startup, abandon_on_cancel=True)
        async with connect(settings.auth, settings.subjects, name="up", wait_s=settings.nats_wait) as connection:
            await join(streams := Streams(connection), startup)
            await check_record(streams, startup, weights)

        async with anyio.create_task_group() as stages:
            async with anyio.create_task_group() as starting:
                for stage, changes in _processes(startup, gateway):
                    start = partial(_start_stage, stage, settings.model_copy(update=changes))
                    starting.start_soon(stages.start, _supervise, stage, start)
            yield settings
            stages.cancel_scope.cancel()


def _read_model(startup: Startup) -> Weights:
    """Read the model before the stages start, so that they do not race to download it or each report its faults."""
    checkpoint = startup.checkpoint_with_weights()
    _ = startup.deployment, startup.max_model_len
    if checkpoint.gguf and not checkpoint.tokenizer_folder:
        checkpoint.gguf.text.check_merges()
    return startup.describe_weights()


def _processes(startup: Startup, gateway: bool) -> list[tuple[str, dict[str, Any]]]:
    settings, ranks = startup.settings, startup.topology.ranks
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = settings.threads or (max(1, cores // len(ranks)) if len(ranks) > 1 else None)
    tensor_size = startup.topology.tensor_parallel_size
    shares = share_machine(settings.device, len(ranks), tensor_size, settings.gpu_memory_utilization)
    plan: list[tuple[str, dict[str, Any]]] = [
        ("decode", {"data_parallel_rank": rank, "threads": threads} | share)
        for rank, share in zip(ranks, shares, strict=True)
    ]
    plan += [(stage, {}) for stage in ("admission", "compile", "detokenize")]
    plan += [("gateway", {"prefix": settings.prefix})] * gateway
    if settings.metrics_port:
        plan = [
            (stage, changes | {"metrics_port": port})
            for port, (stage, changes) in enumerate(plan, settings.metrics_port)
        ]
    return plan


async def _start_stage(stage: str, settings: Settings) -> Child:
    # -P keeps the working directory off the import path, where a user's own `schemas.py` may lie.
    child = Child([sys.executable, "-P", "-m", "headrace", "stage", stage], environment=settings.as_environment())
    try:
        while (line := await child.line()) is not None:
            if line.startswith("ready"):
                return child
        status = await child.wait()
        # A stage that exits with a set-up error has already printed it.
        raise SetupError(
            "" if status == _SETUP_ERROR_STATUS else f"the {stage} stage died with status {status} while starting"
        )
    except BaseException:
        await child.stop()
        raise


async def _supervise(name: str, start: Callable[[], Awaitable[Child]], *, task_status: TaskStatus[None]) -> None:
    """Restart the child whenever it exits. Only the first start may fail for good: later, requests are waiting."""
    child = await start()
    task_status.started()
    pause_s = 0.0
    while True:
        started_at = anyio.current_time()
        try:
            log.warning("%s exited with status %d; restarting it", name, await child.wait())
        finally:
            await child.stop()
        if anyio.current_time() - started_at > _STEADY_AFTER_S:
            pause_s = 0
        while True:
            await anyio.sleep(pause_s)
            pause_s = min(2 * pause_s + 0.1, _LONGEST_PAUSE_S)
            try:
                child = await start()
                break
            except SetupError as error:
                log.error("%s did not start; trying again. %s", name, error)
