"""What the client commands share: their connection, and how they stop."""

import logging
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_args

import anyio
import click

from ...schemas.errors import Stage, leaves_of
from ..broker.connection import Connection, connect
from ..client import Client, HeadraceError, NoCluster, NotPermitted
from ..client.bodies import checked_name
from ..config.settings import BrokerSettings, resolve
from .common import F, flags_of, printable
from .serving import run_until_signal

STALL_NOTICE_S = 3.0
_CONNECTION_POLL_S = 0.5
# Without a handler, Python prints the connection's warnings, which quote the library's errors.
_SILENCE = logging.NullHandler()


@dataclass(frozen=True)
class Session:
    connection: Connection
    client: Client


class CannotStart(click.ClickException):
    exit_code = 2


def name_option(_: click.Context, option: click.Parameter, given: Any) -> Any:
    """A click callback: an id or a tenant is refused before any connection is made."""
    try:
        for name in given if isinstance(given, tuple) else [] if given is None else [given]:
            checked_name("tenant" if option.name == "tenant" else "id", name)
    except HeadraceError as error:
        raise CannotStart(str(error)) from None
    return given


def tenant_flags(command: F) -> F:
    help = "Whose requests these are. Default: default."
    tenant = click.option("--tenant", default="default", envvar="HEADRACE_TENANT", callback=name_option, help=help)
    return tenant(flags_of(BrokerSettings)(command))


def run_connected(flags: dict[str, Any], main: Callable[[Session], Awaitable[None]]) -> None:
    """Ctrl-C cancels `main`. The client's errors become one line and an exit status."""
    settings = resolve(BrokerSettings, flags)
    logging.getLogger("headrace").addHandler(_SILENCE)

    async def connected() -> None:
        async with (
            connect(settings.auth, settings.subjects, name="cli") as connection,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_note_outages, connection)
            await main(Session(connection, Client._over(connection, flags.get("tenant", "default"))))
            tasks.cancel_scope.cancel()

    try:
        finished = run_until_signal(connected)
    except ExceptionGroup as errors:
        match next(leaves_of(errors)):
            case NoCluster() | NotPermitted() as error:
                raise CannotStart(str(error)) from None
            case HeadraceError() as error:
                raise click.ClickException(str(error)) from None
            case BrokenPipeError() as error:
                raise error from None  # Click ends quietly on it.
            case _:
                raise
    if not finished:
        raise click.Abort


def note(message: str) -> None:
    print(f"headrace: {printable(message)}", file=sys.stderr, flush=True)


async def _note_outages(connection: Connection) -> None:
    was_connected, where = True, connection.auth.public_url
    while not connection.closed.is_set():
        if connection.connected != was_connected:
            was_connected = connection.connected
            note(f"the broker at {where} is back" if was_connected else f"lost the broker at {where}; waiting for it")
        await anyio.sleep(_CONNECTION_POLL_S)


async def note_missing_stages(session: Session) -> None:
    """Tell the user if a stage is missing, since a stored request then waits with no sign of why."""
    await anyio.sleep(STALL_NOTICE_S)
    try:
        running = {worker.stage for worker in (await session.client.status()).workers}
    except NotPermitted:
        return
    except NoCluster:
        if not session.connection.connected:
            return
        running = set()
    if missing := [stage for stage in get_args(Stage) if stage not in running]:
        note(f"not running: {', '.join(missing)}; stored requests wait until `headrace up` or `headrace stage` runs")
