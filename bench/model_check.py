"""The promises on a real reasoning model, as a Q4_K_M file and quantized on loading. Exits with 1 if one is broken.

Over NATS, a request reasons and then answers under a schema. A bad grammar beside it fails alone. The same request
then loses its decode worker in the middle of its reasoning, and must still give the same text.
"""

import argparse
import json
import sys

import anyio
import jsonschema
import psutil
import servers
from workloads import BOOKING

from headrace import Client

CHECKPOINT = "HuggingFaceTB/SmolLM3-3B"
GGUF = "ggml-org/SmolLM3-3B-GGUF:Q4_K_M"
MESSAGE = (
    "Make a record of this. I am Nora Haddad, at your hotel in Lima with the booking number 48213: a studio for 3 "
    "nights, with breakfast. I need an invoice."
)
REQUEST = {
    "messages": [{"role": "user", "content": MESSAGE}],
    "structured_outputs": {"json": BOOKING},
    "chat_template_kwargs": {"enable_thinking": True},
    "thinking_token_budget": 160,
    "max_tokens": 400,
    "temperature": 0,
    "stream": True,
}
BAD_REQUEST = {"prompt": "Hello", "structured_outputs": {"grammar": "root ::= missing"}}
_PIECES_BEFORE_KILL = 20
_PATIENCE_S = 600


def text_of(events, kind):
    return "".join(event.text for event in events if event.type == kind)


async def decode_pids(client):
    return {worker.pid for worker in (await client.status()).workers if worker.stage == "decode"}


async def beside_a_bad_grammar(client):
    """The request's events, and the bad one's last event."""
    events, bad_ending = [], None
    async for event in (await client.submit(REQUEST)).events():
        events.append(event)
        if event.type == "reasoning" and not bad_ending:
            *_, bad_ending = [each async for each in (await client.submit(BAD_REQUEST)).events()]
    return events, bad_ending


async def with_a_killed_worker(client):
    """The request's events, and whether another worker than the first finished it."""
    events, first = [], await decode_pids(client)
    async for event in (await client.submit(REQUEST)).events():
        events.append(event)
        if event.type == "reasoning" and len(events) == _PIECES_BEFORE_KILL:
            for pid in first:
                psutil.Process(pid).kill()
    return events, first.isdisjoint(await decode_pids(client))


def read_booking(text):
    try:
        jsonschema.validate(booking := json.loads(text), BOOKING)
    except (ValueError, jsonschema.ValidationError):
        return None
    return booking


async def findings(url):
    with anyio.fail_after(_PATIENCE_S):
        async with Client(url) as client:
            events, bad_ending = await beside_a_bad_grammar(client)
            again, replaced = await with_a_killed_worker(client)
    kinds, booking = list(dict.fromkeys(event.type for event in events)), read_booking(text_of(events, "content"))
    same_text = all(text_of(again, kind) == text_of(events, kind) for kind in ("reasoning", "content"))
    return {
        "reasoning, its end, then the answer": kinds == ["accepted", "reasoning", "reasoning_end", "content", "done"],
        f"the answer is valid: {text_of(events, 'content')!a}": booking is not None,
        "it has the guest's name": bool(booking) and booking["guest_name"] == "Nora Haddad",
        "a bad grammar fails alone": getattr(bad_ending, "code", None) == "grammar_invalid",
        "a killed worker is taken over, with the same text": replaced and same_text and again[-1].type == "done",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHECKPOINT, help="a 16-bit checkpoint, to quantize to int4")
    parser.add_argument("--gguf", default=GGUF, help="a GGUF file, or REPO:TAG")
    args = parser.parse_args()
    passed = True
    for model, flags in ((args.gguf, []), (args.model, ["--quantization", "int4"])):
        print(model, *flags, flush=True)
        with servers.headrace(*flags, model=model) as server:
            for claim, holds in anyio.run(findings, server.nats_url).items():
                print("  ok    " if holds else "  FAILED", claim, flush=True)
                passed &= holds
    sys.exit(not passed)


if __name__ == "__main__":
    main()
