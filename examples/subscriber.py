"""Print a tenant's events as they happen, with nothing but nats-py. Stop it with Ctrl-C.

A live subscription hears nothing from before it began or while it was cut off. `seq` shows such a gap.
"""

import asyncio
import contextlib
import json
import os

import nats

URL = os.environ.get("HEADRACE_NATS_URL", "nats://127.0.0.1:4222")
PREFIX = os.environ.get("HEADRACE_PREFIX", "llm")
TENANT = os.environ.get("HEADRACE_TENANT", "default")


async def main() -> None:
    async with await nats.connect(URL, max_reconnect_attempts=-1) as client:
        subscription = await client.subscribe(f"{PREFIX}.out.{TENANT}.*")
        await client.flush()
        print("listening", flush=True)
        next_seq: dict[str, int] = {}
        async for message in subscription.messages:
            event = json.loads(message.data)
            id, seq, kind = event["id"], event["seq"], event["type"]
            if seq != next_seq.pop(id, 0):
                print(id, f"gap before {seq}; the stored events are on {PREFIX}.log.out.{TENANT}.{id}")
            if kind not in ("done", "error"):
                next_seq[id] = seq + 1
            detail = event.get("text") or event.get("message") or event.get("finish_reason") or ""
            print(id, seq, kind, json.dumps(detail), flush=True)  # As JSON, so that no text can steer the terminal.


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
