"""The client packages against a real model: a tool loop and a typed answer each, streamed and not."""

import argparse
import sys
import time

import _paths  # noqa: F401
import anyio
import servers

from support.sdks import CLIENTS, Person, Server


async def check(url, model):
    failures = 0
    for name, (loop, typed) in CLIENTS.items():
        for streamed in (False, True):
            for task in (loop, typed):
                server, started = Server(url, "unused", model), time.monotonic()
                try:
                    outcome = await task(server, streamed)
                    is_right = (
                        outcome == Person(name="Ada", age=36) if task is typed else outcome and server.asked_about
                    )
                except Exception as error:  # noqa: BLE001 - Each package has its own errors.
                    outcome, is_right = error, False
                failures += not is_right
                case = f"{name}, {'tool loop' if task is loop else 'typed answer'}{', streamed' * streamed}"
                print(f"{'ok' if is_right else 'FAILED'}: {case}, {time.monotonic() - started:.0f} s: {outcome!r:.100}")
    return bool(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    flags = ["--max-model-len", "8192", *["--quantization", "int4"] * (not args.model.endswith(".gguf"))]
    with servers.headrace(*flags, model=args.model) as server:
        return anyio.run(check, server.url, args.model)


if __name__ == "__main__":
    sys.exit(main())
