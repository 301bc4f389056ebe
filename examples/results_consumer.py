"""Take each of a tenant's results from a durable consumer, with nothing but nats-py. Stop it with Ctrl-C.

The broker remembers what was acknowledged, so a restart misses nothing, and several copies share the results.
"""

import asyncio
import contextlib
import json
import os

import nats

URL = os.environ.get("HEADRACE_NATS_URL", "nats://127.0.0.1:4222")
PREFIX = os.environ.get("HEADRACE_PREFIX", "llm")
TENANT = os.environ.get("HEADRACE_TENANT", "default")
# Whoever may create consumers on the stream, and knows this name, can change the consumer.
CONSUMER = os.environ.get("CONSUMER_NAME", f"example-{TENANT}")


async def main() -> None:
    async with await nats.connect(URL, max_reconnect_attempts=-1) as client:
        results = await client.jetstream().pull_subscribe(
            f"{PREFIX}.log.results.{TENANT}.*", durable=CONSUMER, stream=f"{PREFIX.upper()}_RESULTS"
        )
        while True:
            try:
                messages = await results.fetch(16, timeout=5)
            except TimeoutError:
                continue
            for message in messages:
                result = json.loads(message.data)
                if "message_parts" in result:
                    result["message"] = await join_parts(client, result.pop("message_parts"))
                # Store it here, under its `result_id`: a crash before the acknowledgement delivers it again.
                print(json.dumps(result), flush=True)
                await message.ack()


async def join_parts(client: nats.NATS, sequences: list[int]) -> dict:
    """A message of about a megabyte or more is stored in pieces."""
    pieces = [await client.jetstream().get_msg(f"{PREFIX.upper()}_PARTS", seq) for seq in sequences]
    return json.loads(b"".join(piece.data for piece in pieces))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
