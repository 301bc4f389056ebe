"""`headrace check`."""

import sys
from pathlib import PurePath
from typing import Any, BinaryIO

import click

from .common import printable
from .display import explain, write, write_json
from .inputs import is_request, name_of, read_json, read_text, under_schema
from .session import Session, run_connected, tenant_flags

_KIND_BY_SUFFIX = {".ebnf": "grammar", ".gbnf": "grammar", ".regex": "regex"}
_ANY_QUESTION = {"messages": [{"role": "user", "content": "Hello"}]}


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "--kind",
    type=click.Choice(["request", "schema", "regex", "grammar"]),
    help="What FILE holds. Default: grammar for .ebnf and .gbnf, regex for .regex, else as its JSON looks.",
)
@click.option("--prompt", is_flag=True, help="Print the text that the model would be given, and nothing else.")
@click.option("--json", "as_json", is_flag=True, help="Print the cluster's answer as JSON.")
@tenant_flags
def check(file: BinaryIO, kind: str | None, prompt: bool, as_json: bool, **flags: Any) -> None:
    """Say whether a schema, grammar or request would be accepted, without generating.

    Exits with 0 if it would, and 1 if not.
    """
    fields = _fields(file, kind or _KIND_BY_SUFFIX.get(PurePath(name_of(file)).suffix.lower()))
    has_input = bool(fields.keys() & {"messages", "prompt"})

    async def main(session: Session) -> None:
        answer = await session.client.check(fields if has_input else _ANY_QUESTION | fields, prompt=prompt)
        if as_json:
            write_json(answer)
        if answer.error:
            raise click.ClickException(explain(answer.error))
        if prompt and answer.prompt is None:
            raise click.ClickException("this deployment's admission stage is too old to show a prompt")
        if prompt and not as_json:
            # A pipe gets the exact text. On a terminal, the shell's own prompt must not seem to be part of it.
            write(f"{answer.prompt}\n" if sys.stdout.isatty() else answer.prompt or "")
        elif not as_json:
            facts = [f"{answer.prompt_tokens} prompt tokens"] * has_input
            facts.append(f"enforced by {answer.backend}" if answer.backend else "no constraint")
            write(f"ok: {', '.join(facts)}\n")
            for pointer in answer.checked_at_end or ():
                write(f"checked only on the finished answer: {printable(pointer)}\n")

    run_connected(flags, main)


def _fields(file: BinaryIO, kind: str | None) -> dict[str, Any]:
    if kind in ("regex", "grammar"):
        return {"structured_outputs": {kind: read_text(file).strip("\n")}}
    value = read_json(file)
    if isinstance(value, dict) and (kind == "request" or (kind is None and is_request(value))):
        return value
    return under_schema(value, name_of(file))
