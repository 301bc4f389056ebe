"""`headrace ask`."""

import io
import secrets
import select
import sys
from contextlib import suppress
from typing import Any, BinaryIO

import anyio
import click

from ...schemas.aliases import BUDGET_ALIASES, CONSTRAINT_ALIASES, take_constraint
from ...schemas.errors import leaves_of
from ..client import HeadraceError
from .display import show_request, summary_of, write
from .inputs import is_request, name_of, read_json, read_text, under_schema
from .session import CannotStart, Session, name_option, note, note_missing_stages, run_connected, tenant_flags

_INPUT_WAIT_S = 3
_BODY_FLAGS = ("max_tokens", "temperature", "seed", "thinking_token_budget", "timeout_s")
_ALIASES_OF = {
    "max_tokens": {"max_completion_tokens"},
    "thinking_token_budget": BUDGET_ALIASES,
    "response_format": CONSTRAINT_ALIASES,
    "structured_outputs": CONSTRAINT_ALIASES,
}


@click.command()
@click.argument("prompt", required=False)
@click.option("--system", help="A system message.")
@click.option("--schema", type=click.File("rb"), help="A file with the JSON schema of the answer.")
@click.option("--regex", help="A pattern that the whole answer matches.")
@click.option("--choice", multiple=True, help="One of the allowed answers. Repeatable.")
@click.option("--grammar", type=click.File("rb"), help="A file with the EBNF grammar of the answer.")
@click.option("--max-tokens", type=int, help="The most tokens of reasoning and answer together.")
@click.option("--temperature", type=float, help="0 is greedy. Default: the model's.")
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--thinking-token-budget", type=int, help="Close the reasoning after this many tokens.")
@click.option("--timeout", "timeout_s", type=float, help="End the request after this many seconds.")
@click.option("--body", type=click.File("rb"), help="A file with any other fields of the request, or all of them.")
@click.option("--id", callback=name_option, help="Asking again under it replays the answer. Default: a new one.")
@click.option("--json", "as_json", is_flag=True, help="Print the events, one JSON object a line.")
@click.option("--verbose", "-v", is_flag=True, help="Show the counts of tokens and the timings after the answer.")
@click.option("--stdin/--no-stdin", default=None, help="Wait for standard input to follow PROMPT, or leave it unread.")
@tenant_flags
def ask(prompt: str | None, system: str | None, id: str | None, as_json: bool, **flags: Any) -> None:
    """Stream the answer to PROMPT. A file or a pipe on standard input follows the prompt, or is the prompt.

    The answer goes to standard output, and reasoning to standard error. Ctrl-C cancels the request, unless it has
    an --id to come back to.
    """
    given = _constraint(flags["schema"], flags["regex"], flags["choice"], flags["grammar"])
    given |= {name: flags[name] for name in _BODY_FLAGS if flags[name] is not None}
    overridden = {other for name in given for other in _ALIASES_OF.get(name, ())}
    fields = _fields_in(flags["body"])
    if prompt not in (None, "-") and _has_input(flags["stdin"]):
        prompt = "\n\n".join(filter(None, [prompt, read_text(sys.stdin.buffer, may_be_empty=True).rstrip("\n")]))
    fields = _conversation(fields, prompt, system)
    body = {name: value for name, value in fields.items() if value is not None and name not in overridden} | given

    async def main(session: Session) -> None:
        client, name = session.client, id or secrets.token_hex(16)
        try:
            handle = await client.submit(body, id=name, fresh=id is None)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(note_missing_stages, session)
                done = await show_request(handle.events(), as_json=as_json)
                tasks.cancel_scope.cancel()
        except BaseException as error:
            interruptions = anyio.get_cancelled_exc_class() | BrokenPipeError  # Ctrl-C, or our reader has gone.
            if id is None and any(isinstance(cause, interruptions) for cause in leaves_of(error)):
                with anyio.move_on_after(2, shield=True), suppress(HeadraceError):
                    await client.attach(name).cancel()
            raise
        if flags["verbose"]:
            write(summary_of(done) + "\n", sys.stderr)
        if done.shortened:
            note(f"the answer was closed early; cut short or filled in: {', '.join(map(repr, done.shortened))}")
        elif done.stop_reason == "repetition" and done.finish_reason == "length":
            note("the answer was ended, because it repeated itself")
        elif done.finish_reason == "length" and done.shortened is None:
            cut = f"the answer was cut off at {done.usage.completion_tokens} tokens, by --max-tokens or the context"
            if take_constraint(dict(body)):
                raise click.ClickException(f"{cut}, before it met its constraint")
            note(cut)

    run_connected(flags, main)


def _has_input(asked: bool | None) -> bool:
    if asked is not None or sys.stdin is None or sys.stdin.isatty():
        return bool(asked)
    # A parent process may leave a pipe open and never write to it.
    with suppress(io.UnsupportedOperation):
        if not select.select([sys.stdin], [], [], _INPUT_WAIT_S)[0]:
            note(f"nothing came on standard input in {_INPUT_WAIT_S} s, so it is not read; --stdin waits for it")
            return False
    return True


def _fields_in(file: BinaryIO | None) -> dict[str, Any]:
    if file is None:
        return {}
    fields = read_json(file)
    if not isinstance(fields, dict):
        raise CannotStart(f"{name_of(file)} must hold a JSON object")
    return fields


def _conversation(fields: dict[str, Any], prompt: str | None, system: str | None) -> dict[str, Any]:
    messages = fields.get("messages") or []
    if prompt is None and not messages and "prompt" not in fields:
        if sys.stdin.isatty():
            raise CannotStart("give a prompt, as an argument or on standard input")
        prompt = "-"
    if prompt == "-":
        prompt = read_text(sys.stdin.buffer).rstrip("\n")
    if prompt is not None and not prompt.strip():
        raise CannotStart("the prompt is empty")
    if not isinstance(messages, list) or (prompt is None and system is None):
        return fields
    before = [] if system is None else [{"role": "system", "content": system}]
    after = [] if prompt is None else [{"role": "user", "content": prompt}]
    return fields | {"messages": [*before, *messages, *after]}


def _constraint(
    schema: BinaryIO | None, regex: str | None, choices: tuple[str, ...], grammar: BinaryIO | None
) -> dict[str, Any]:
    if sum(given is not None for given in (schema, regex, choices or None, grammar)) > 1:
        raise CannotStart("give one of --schema, --regex, --choice and --grammar")
    if schema:
        value = read_json(schema)
        if isinstance(value, dict) and is_request(value):
            raise CannotStart(f"{name_of(schema)} holds a request and not a schema; give it as --body")
        return under_schema(value, name_of(schema))
    given = {"regex": regex, "choice": list(choices) or None, "grammar": grammar and read_text(grammar)}
    return next(({"structured_outputs": {kind: value}} for kind, value in given.items() if value is not None), {})
