"""`headrace cancel` and `headrace purge`."""

import sys
from typing import Any

import click

from ..client.operator import Operator
from .session import CannotStart, Session, name_option, run_connected, tenant_flags


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...", callback=name_option)
@click.option("--all", "whole_tenant", is_flag=True, help="Every open request of the tenant.")
@tenant_flags
def cancel(ids: tuple[str, ...], whole_tenant: bool, **flags: Any) -> None:
    """Cancel requests, wherever they are. Their text so far is kept."""
    _check_targets(ids, whole_tenant)

    async def main(session: Session) -> None:
        if whole_tenant:
            count = len(await Operator(session.connection, flags["tenant"]).cancel_open())
            click.echo(f"cancelled the open requests of the tenant {flags['tenant']}: {count}")
        for id in ids:
            await session.client.attach(id).cancel()
            click.echo(f"stored a cancel for {id}")

    run_connected(flags, main)


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...", callback=name_option)
@click.option("--all", "whole_tenant", is_flag=True, help="Every request of the tenant.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before purging a whole tenant.")
@tenant_flags
def purge(ids: tuple[str, ...], whole_tenant: bool, yes: bool, **flags: Any) -> None:
    """Delete requests, stored responses, files and batches from the broker. Open ones are cancelled first."""
    _check_targets(ids, whole_tenant)
    tenant = flags["tenant"]
    if whole_tenant and not yes:
        if not sys.stdin.isatty():
            raise CannotStart(f"this deletes every request and result of the tenant {tenant}; add --yes to go on")
        if not click.confirm(f"Delete every request and result of the tenant {tenant}?", err=True):
            raise click.ClickException("nothing was purged")

    async def main(session: Session) -> None:
        operator = Operator(session.connection, tenant)
        for id in ids or (None,):
            what, count = id or f"the tenant {tenant}", await operator.purge(id)
            click.echo(f"purged {what}: {count} messages" if count else f"nothing is stored of {what}")

    run_connected(flags, main)


def _check_targets(ids: tuple[str, ...], whole_tenant: bool) -> None:
    # No ids must not mean all of them, because an empty shell variable also gives no ids.
    if bool(ids) == whole_tenant:
        raise CannotStart("give either ids, or --all for the whole tenant")
