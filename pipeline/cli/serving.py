"""The commands that run stages. They import the server's libraries only when run, so the clients need none."""

import atexit
import importlib.util
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import anyio
import click

from ...schemas.errors import SetupError, leaves_of
from ..config.settings import Settings, resolve
from ..observability.logging import configure_logging
from .common import flags_of

if TYPE_CHECKING:
    from ..startup import Startup

log = logging.getLogger(__name__)

STAGES = ("admission", "compile", "decode", "detokenize", "gateway")
_PACKAGES_OF_EXTRA = {
    "http": ("starlette", "uvicorn", "prometheus_client", "python_multipart"),
    "server": ("tokenizers", "torch", "xgrammar", "prometheus_client"),
}
_EPILOG = "Each flag is also an environment variable: --max-model-len is HEADRACE_MAX_MODEL_LEN."


def begin(name: str, flags: dict[str, Any], **defaults: Any) -> "Startup":
    """Check the installed packages, resolve the settings and set up logging. Every serving command starts here."""
    extra = "http" if name == "gateway" else "server"
    if not all(map(importlib.util.find_spec, _PACKAGES_OF_EXTRA[extra])):
        raise SetupError(f"`{name}` needs the server's packages; install Headrace with its [{extra}] extra")
    from ..startup import start_up

    settings = resolve(Settings, flags)
    settings = settings.model_copy(update={k: v for k, v in defaults.items() if k not in settings.model_fields_set})
    configure_logging(name, settings.log_level, settings.log_format)
    return start_up(settings)


def run_until_signal(main: Callable[[], Awaitable[None]]) -> bool:
    """Run `main`, cancelling it on Ctrl-C, SIGTERM or a hang-up. Says whether it finished by itself."""
    finished = False

    async def run() -> None:
        nonlocal finished

        async def cancel_on_signal() -> None:
            async for _ in signals:
                tasks.cancel_scope.cancel()

        # The receiver outlasts the clean-up, so that a second Ctrl-C cannot cut it short.
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_on_signal)
                await main()
                finished = not tasks.cancel_scope.cancel_called
                tasks.cancel_scope.cancel()

    anyio.run(run)
    return finished


def run_or_exit_on_signal(main: Callable[[], Awaitable[None]], status: int = 130) -> None:
    """Exit at once on a signal, because an orderly exit would wait for the threads that download a model."""
    if not run_until_signal(main):
        _exit_now(status)


def _exit_now(status: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


@click.command(epilog=_EPILOG)
@flags_of(Settings)
def up(**flags: Any) -> None:
    """Run the whole cluster on this machine.

    Without --nats-url it starts a private nats-server on loopback.
    """
    startup = begin("up", flags)
    from ..supervisor.cluster import cluster

    async def main() -> None:
        async with cluster(startup, gateway=True) as settings:
            if not (startup.settings.nats_url or settings.data_dir):
                log.warning("the streams are in a temporary folder; give --data-dir to keep them across restarts")
            where = f"{settings.auth.public_url} (prefix {settings.prefix}) and {settings.http_url(settings.port)}"
            click.echo(f"ready: {settings.model_name} at {where}")
            if settings.console:
                click.echo(f"console: {settings.http_url(settings.port)}/")
            await anyio.sleep_forever()

    run_or_exit_on_signal(main, 0)


@click.command(epilog=_EPILOG)
@click.argument("name", type=click.Choice(STAGES))
@flags_of(Settings)
def stage(name: str, **flags: Any) -> None:
    """Run one stage against --nats-url. Stages start in any order."""
    startup = begin(name, flags)
    from ..workers.runner import run_stage

    # Our threads may be inside native code, which an orderly exit would wait for or crash under.
    try:
        anyio.run(run_stage, name, startup)
    except Exception as error:
        if isinstance(next(leaves_of(error)), SetupError):
            atexit.register(_exit_now, 2)
            raise
        log.exception("the stage failed")
        _exit_now(1)
    _exit_now(0)


@click.command(epilog=_EPILOG)
@flags_of(Settings)
def init(**flags: Any) -> None:
    """Create the streams and record the deployment, or change both.

    Give --nats-url, or the --data-dir of a private broker that is not running.
    """
    startup = begin("init", flags)
    from ..broker.connection import connect
    from ..broker.layout import Streams
    from ..config.deployment import initialize
    from ..supervisor.cluster import supervised_broker

    settings, record = startup.settings, startup.deployment

    async def record_at(settings: Settings) -> None:
        async with connect(settings.auth, settings.subjects, name="init", wait_s=settings.nats_wait) as connection:
            await initialize(Streams(connection), startup)

    async def main() -> None:
        if settings.data_dir is None:
            return await record_at(settings)
        async with supervised_broker(settings.model_copy(update={"nats_port": 0})) as private:
            return await record_at(private)

    run_or_exit_on_signal(main)
    sizes = f"data-parallel size {record.data_parallel_size}, tensor-parallel size {record.tensor_parallel_size}"
    click.echo(f"recorded {record.model} under the prefix {settings.prefix}: {sizes}")


COMMANDS = [up, stage, init]
