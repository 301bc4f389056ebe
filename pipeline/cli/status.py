"""`headrace status`."""

from typing import Any

import anyio
import click

from ...schemas.status import Status
from ..client import Client, NoCluster
from ..config.settings import BrokerSettings
from .common import flags_of
from .display import write_json
from .session import Session, note, run_connected

_WATCH_INTERVAL_S = 1.0


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print the cluster's answer as JSON, one line a refresh.")
@flags_of(BrokerSettings)
def status(watch: bool, as_json: bool, **flags: Any) -> None:
    """Show health, the stages, their queues and workers, KV use, tokens a second and storage."""
    from .dashboard import dashboard  # Only this command pays for importing rich's tables.

    async def main(session: Session) -> None:
        first = await session.client.status()
        with dashboard(live=watch and not as_json) as draw:
            show = write_json if as_json else draw
            show(first)
            while watch:
                await anyio.sleep(_WATCH_INTERVAL_S)
                show(await _next_answer(session.client))

    run_connected(flags, main)


async def _next_answer(client: Client) -> Status:
    """Retry until a stage answers, so that --watch survives a restart of the cluster."""
    noted = False
    while True:
        try:
            return await client.status()
        except NoCluster as error:
            if not noted:
                note(f"waiting: {error}")
            noted = True
            await anyio.sleep(_WATCH_INTERVAL_S)
