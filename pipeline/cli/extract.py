"""`headrace extract`."""

import codecs
import json
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import anyio
import click

from ...schemas.aliases import take_constraint
from ...schemas.errors import RequestError, SetupError, leaves_of
from ..client import NoCluster, NotPermitted
from ..extract.answers import Answers
from ..extract.columns import columns_of
from ..extract.documents import USUAL_COLUMNS, rows_in
from ..extract.output import SUFFIXES, write_table
from ..extract.runner import DEFAULTS, INSTRUCTION, answer_all, with_document
from .display import explain
from .inputs import is_request, name_of, read_json, under_schema
from .progress import kinds_of, show_progress
from .session import CannotStart, Session, note, note_missing_stages, run_connected, tenant_flags


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@click.option("--schema", type=click.File("rb"), required=True, help="A file with the JSON schema of one answer.")
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="A .csv, .tsv or .jsonl file.")
@click.option("--column", help=f"The column of the documents. Default: {', '.join(USUAL_COLUMNS)}.")
@click.option("--encoding", default="utf-8-sig", help="The input's, such as cp1252 or utf-16. Default: UTF-8.")
@click.option("--system", default=INSTRUCTION, help="The instruction. The schema follows it.")
@click.option("--max-tokens", type=click.IntRange(1), help=f"For each document. Default: {DEFAULTS['max_tokens']}.")
@click.option("--thinking-token-budget", type=click.IntRange(0), help="Let the model reason. Default: it does not.")
@click.option("--no-repetition-detection", is_flag=True, help="For documents whose values do repeat many times.")
@click.option("--concurrency", type=click.IntRange(1, 10_000), default=256, help="Documents in flight. Default: 256.")
@tenant_flags
def extract(source: Path, schema: BinaryIO, output: Path, column: str | None, encoding: str, **flags: Any) -> None:
    """Fill a table from the documents in INPUT: a CSV or JSONL file, or a folder of text files.

    If it is interrupted, run the same command again. Exits with 1 if any row is cut or failed.
    """
    output = output.resolve()
    _check_files(source, output, encoding)
    request, columns = _request(schema, flags)
    answers, is_finished = Answers(output.with_name(f"{output.name}.state")), False

    def tally() -> str:
        return f"{answers.counts.total()} of {answers.total} rows: {kinds_of(answers.counts)}"

    async def main(session: Session) -> None:
        with suppress(NoCluster, NotPermitted):  # The requests are stored, and then wait for the stages.
            if (why := (await session.client.check(with_document(request, "-"))).error) and not why.retryable:
                raise SetupError(explain(why))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note_missing_stages, session)
            tasks.start_soon(show_progress, answers.total, answers.counts, tally)
            await answer_all(session.client, answers, request, flags["concurrency"])
            tasks.cancel_scope.cancel()

    has_begun = answers.run > 1
    try:
        answers.load(rows_in(source, column, encoding, leave_out=output), json.dumps(request).encode())
        if not answers.total:
            raise CannotStart(f"{source} holds no documents")
        if has_begun:
            note(f"going on from {tally()}")
        has_begun = True
        run_connected(flags, main)
        write_table(output, answers, columns)
        first = next((f"{place}: {each.error}" for place, _, each in answers.in_order() if each.error), None)
        is_finished = not answers.has_retryable()
    except click.Abort:
        note(f"interrupted at {tally()}; run the same command to go on")
        raise
    except (OSError, sqlite3.OperationalError, ExceptionGroup) as error:
        _explain_file_trouble(next(leaves_of(error)), output)
        raise
    finally:
        answers.close(keep=has_begun and not is_finished)
    if first:
        again = "" if is_finished else " The same command tries again those that may pass."
        raise click.ClickException(f"{tally()}, in {output}; the first fault is at {first}{again}")
    note(f"{tally()}, in {output}")


def _check_files(source: Path, output: Path, encoding: str) -> None:
    if output.suffix.lower() not in SUFFIXES or output.is_dir():
        raise CannotStart("the output must be a file whose name ends in .csv, .tsv or .jsonl")
    if output.exists() and output.samefile(source):
        raise CannotStart("the output would replace the input; choose another")
    try:
        codecs.getincrementaldecoder(encoding)
        "".encode(encoding)
    except LookupError:
        raise CannotStart(f"--encoding {encoding} is not known; try cp1252 or utf-16") from None


def _request(file: BinaryIO, flags: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Every document's request without the document, and the schema's columns."""
    if isinstance(value := read_json(file), dict) and is_request(value):
        raise CannotStart(f"{name_of(file)} holds a request and not a schema")
    held = under_schema(value, name_of(file))
    try:
        constraint = take_constraint(dict(held))
        columns = columns_of(json.loads(constraint.source)) if constraint else []
    except (RequestError, ValueError) as error:
        raise CannotStart(f"{name_of(file)}: {error}") from None
    budget = flags["thinking_token_budget"]
    thinking = (
        {"reasoning_effort": "medium", "thinking_token_budget": budget} if budget else {"reasoning_effort": "none"}
    )
    limit = {"max_tokens": flags["max_tokens"] or DEFAULTS["max_tokens"] + (budget or 0)}
    loops = {"repetition_detection": None} if flags["no_repetition_detection"] else {}
    return DEFAULTS | held | thinking | limit | loops | {
        "messages": [{"role": "system", "content": flags["system"]}]
    }, columns


def _explain_file_trouble(cause: BaseException, output: Path) -> None:
    match cause:
        case OSError():
            raise CannotStart(f"cannot use {cause.filename or output}: {cause.strerror}") from None
        case sqlite3.OperationalError():
            raise CannotStart(f"cannot keep the answers; check that {output.parent} and TMPDIR have room") from None
