"""The client packages against a real model: a tool loop and a typed answer each, streamed and not."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import _paths  # noqa: F401
import anyio
import servers

from support.sdks import CLIENTS, Person, Server


def passes(url, model, name, task, streamed):
    server, is_loop = Server(url, "unused", model), task is CLIENTS[name][0]
    try:
        outcome = anyio.run(task, server, streamed)
        is_right = "Oslo" in server.asked_about and "7" in outcome if is_loop else outcome == Person(name="Ada", age=36)
    except Exception as error:  # noqa: BLE001 - Each package has its own errors.
        outcome, is_right = error, False
    case = f"{name}, {'tool loop' if is_loop else 'typed answer'}{', streamed' * streamed}"
    print(f"{'ok' if is_right else 'FAILED'}: {case}: {outcome!r:.200}")
    return is_right


def check(url, model, only):
    """The cases run at once, because a batch costs little more than one stream."""
    import agents, anthropic, litellm, openai, pydantic_ai  # noqa: E401, F401, I001 - Threads must not import them at once.

    cases = [(name, task, streamed) for name, tasks in CLIENTS.items() for task in tasks for streamed in (False, True)]
    cases = [case for case in cases if case[1].__name__.endswith(only)]
    with ThreadPoolExecutor(len(cases)) as pool:
        return not all(list(pool.map(lambda case: passes(url, model, *case), cases)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--only", choices=("loop", "typed"), default="")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    flags = ["--max-model-len", "8192", *["--quantization", "int4"] * (not args.model.endswith(".gguf"))]
    with servers.headrace(*flags, model=args.model) as server:
        return check(server.url, args.model, args.only)


if __name__ == "__main__":
    sys.exit(main())
