"""`headrace demo`."""

import os
import sys
from typing import Any

import anyio
import click

from ...schemas.events import Done, Error
from ..broker.connection import connect
from ..client import Client
from ..config.settings import DEFAULT_MODEL, Settings, variable
from .display import Transcript, explain, write
from .serving import begin, run_or_exit_on_signal

# The other variables describe the user's own deployment, which the demo must neither join nor collide with.
_KEPT_VARIABLES = (
    "model",
    "tokenizer",
    "device",
    "dtype",
    "quantization",
    "compute_dtype",
    "threads",
    "kernels",
    "log_level",
)
_PRIVATE = {"nats_port": 0, "storage_size": "256MiB", "reasoning_parser": "deepseek_r1"}
_THINKING_BUDGET = 32
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 30},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}


@click.command()
@click.option("--model", help=f"A chat model on the Hugging Face hub, or a folder. Default: {DEFAULT_MODEL}.")
@click.option("--device", help="auto, cpu, cuda or cuda:N. Default: auto.")
def demo(**flags: Any) -> None:
    """Start a private cluster, stream a few requests through it, and stop it."""
    for name in Settings.model_fields.keys() - _KEPT_VARIABLES:
        os.environ.pop(variable(name), None)
    startup = begin("demo", flags | _PRIVATE, log_level="warning")
    from ..supervisor.cluster import cluster

    as_expected = False

    async def main() -> None:
        nonlocal as_expected
        write(f"Starting a private broker and four stages for {startup.settings.model} ...\n")
        async with (
            cluster(startup, gateway=False) as settings,
            connect(settings.auth, settings.subjects, name="demo") as connection,
        ):
            client = Client._over(connection)
            as_expected = all([await act(client) for act in (_free_text, _reasoning_then_json, _broken_grammar)])

    run_or_exit_on_signal(main)
    if not as_expected:
        raise click.ClickException("a request did not end as the demo expects; see above")
    write('\nThe cluster has stopped. For one that stays, run `headrace up`, and then `headrace ask "Hello"`.\n')


async def _free_text(client: Client) -> bool:
    question = "In two sentences, what does a watermill do?"
    write(f"\n1. Free text\n> {question}\n")
    return isinstance(await _stream(client, _chat(question, max_tokens=96)), Done)


async def _reasoning_then_json(client: Client) -> bool:
    question = "Name: Ada Lovelace. Age: 36. City: London. Describe this person as JSON."
    write(
        "\n2. Reasoning, then JSON under a schema\n"
        "SmolLM2 was not trained to reason. So the demo opens the <think> block in the prompt, and\n"
        f"thinking_token_budget closes it after {_THINKING_BUDGET} tokens. The schema holds from there on.\n"
        f"> {question}\n"
    )
    body = _chat(question, max_tokens=160, thinking_token_budget=_THINKING_BUDGET, structured_outputs={"json": _PERSON})
    body["messages"].append({"role": "assistant", "content": "<think>\n"})
    terminal = await _stream(client, body | {"continue_final_message": True})
    return isinstance(terminal, Done) and terminal.finish_reason == "stop"


async def _broken_grammar(client: Client) -> bool:
    write("\n3. Three requests at once: the broken grammar fails alone\n")
    bodies = {
        "choice": _chat("What colour is a clear sky?", structured_outputs={"choice": ["blue", "green", "red"]}),
        "broken": _chat("Greet me.", structured_outputs={"grammar": "root ::= greeting"}),
        "regex": _chat("In which year did people first walk on the Moon?", structured_outputs={"regex": r"\d{4}"}),
    }
    codes = {}

    async def run(id: str) -> None:
        result = await (await client.submit(bodies[id], id=id)).result(check=False)
        outcome = explain(result.error) if result.error else result.message and result.message.content
        write(f"{id}: {bodies[id]['messages'][0]['content']} -> {outcome}\n")
        codes[id] = result.error.code if result.error else result.finish_reason

    async with anyio.create_task_group() as tasks:
        for id in bodies:
            tasks.start_soon(run, id)
    return codes == {"choice": "stop", "broken": "grammar_invalid", "regex": "stop"}


def _chat(question: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}], "temperature": 0, **fields}


async def _stream(client: Client, body: dict[str, Any]) -> Done | Error:
    terminal = await Transcript(aside=sys.stdout).show((await client.submit(body)).events())
    if isinstance(terminal, Error):
        write(f"({explain(terminal)})\n")
    else:
        usage = terminal.usage
        reasoning = f", {usage.reasoning_tokens} of them reasoning" if usage.reasoning_tokens else ""
        write(f"({terminal.finish_reason}: {usage.completion_tokens} tokens{reasoning})\n", dim=True)
    return terminal
