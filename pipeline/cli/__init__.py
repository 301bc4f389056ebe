"""The `headrace` command."""

import sys
from typing import NoReturn

import click

from ...schemas.errors import SetupError, leaves_of
from . import ask, batch, check, demo, extract, manage, serving, status, tail
from .common import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="headrace")
def headrace() -> None:
    """LLM inference as a stream pipeline over NATS."""


_CLIENTS = (ask.ask, batch.batch, extract.extract, check.check, tail.tail, status.status, manage.cancel, manage.purge)
for _command in (*serving.COMMANDS, demo.demo, *_CLIENTS):
    headrace.add_command(_command)


def main() -> None:
    try:
        sys.exit(headrace.main(prog_name="headrace", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.ClickException, click.Abort, KeyboardInterrupt, SetupError, BaseExceptionGroup) as error:
        match next(leaves_of(error)):
            case click.Abort() | KeyboardInterrupt():
                sys.exit(130)
            case click.ClickException() as cause:
                _fail(cause.format_message(), cause.exit_code)
            case SetupError() as cause:
                _fail(str(cause), 2)
        raise


def _fail(message: str, status: int) -> NoReturn:
    if message:
        click.echo(f"headrace: {printable(' '.join(message.split()))}", err=True)
    sys.exit(status)
