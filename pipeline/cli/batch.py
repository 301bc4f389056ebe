"""`headrace batch`."""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import anyio
import click

from ...schemas.errors import leaves_of
from ..batch.entries import entries_in
from ..batch.output import open_output
from ..batch.runner import BatchRunner
from ..batch.table import EntryTable
from .inputs import name_of
from .progress import kinds_of, show_progress
from .session import CannotStart, Session, note, note_missing_stages, run_connected, tenant_flags


@click.command()
@click.argument("file", metavar="IN.jsonl", type=click.File("rb"))
@click.option("-o", "--output", metavar="OUT.jsonl", type=click.Path(path_type=Path), required=True, help="Replies.")
@click.option("--concurrency", type=click.IntRange(1, 10_000), default=256, help="Lines in flight. Default: 256.")
@click.option("--retries", type=click.IntRange(0, 100), default=2, help="Of a retryable failure. Default: 2.")
@click.option("--any-model", is_flag=True, help="Ignore the lines' `model`, for a file made for another service.")
@tenant_flags
def batch(file: BinaryIO, output: Path, concurrency: int, retries: int, any_model: bool, **flags: Any) -> None:
    """Run a file of requests: OpenAI's batch lines, or bare bodies.

    If it is interrupted or some lines fail, run the same command again. Exits with 1 if any line has an error.
    """
    if str(output) == "-":
        raise CannotStart("the output must be a file, so that a second run can go on from it")

    async def main(session: Session) -> None:
        with open_output(output, table) as written:
            if written.unmatched:
                note(f"{written.unmatched} earlier replies match no line of this input; see {written.unmatched_path}")
            if kept := table.answered:
                note(f"going on from {output}, which has {kept} of {table.total} replies")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(note_missing_stages, session)
                tasks.start_soon(show_progress, table.total, table.counts, partial(_tally, table))
                await BatchRunner(session.client, table, written, concurrency=concurrency, retries=retries).run()
                tasks.cancel_scope.cancel()

    with closing(EntryTable()) as table:
        try:
            table.load(entries_in(file, any_model=any_model))
            if not table.total:
                raise CannotStart(f"{name_of(file)} holds no requests")
            run_connected(flags, main)
        except click.Abort:
            note(f"interrupted at {_tally(table)}; run the same command to go on")
            raise
        except (OSError, sqlite3.OperationalError, ExceptionGroup) as error:
            _explain_file_trouble(error, output)
            raise
        if error_line := table.first_error():
            first = f"the first is on line {error_line['line']}: {error_line['message']}"
            raise click.ClickException(f"{_tally(table)}, in {output}; {first}")
        note(f"{_tally(table)}, in {output}")


def _tally(table: EntryTable) -> str:
    return f"{table.answered} of {table.total} answered, {table.counts['failed']} failed ({kinds_of(table.counts)})"


def _explain_file_trouble(error: Exception, output: Path) -> None:
    match next(leaves_of(error)):
        case OSError() as cause:
            raise CannotStart(f"cannot write {output}: {cause.strerror}") from None
        case sqlite3.OperationalError():
            raise CannotStart("cannot keep the batch in a temporary file; point TMPDIR at a folder with room") from None
