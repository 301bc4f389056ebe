"""Store a request with nothing but nats-py, and print its id.

python examples/publisher.py "Name three rivers."
"""

import asyncio
import json
import os
import sys
import uuid

import nats

URL = os.environ.get("HEADRACE_NATS_URL", "nats://127.0.0.1:4222")
PREFIX = os.environ.get("HEADRACE_PREFIX", "llm")
TENANT = os.environ.get("HEADRACE_TENANT", "default")
INBOX_PREFIX = os.environ.get("HEADRACE_NATS_INBOX_PREFIX", "_INBOX")


async def main(question: str) -> None:
    id = uuid.uuid4().hex
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 200, "metadata": {"from": "publisher"}}
    async with await nats.connect(URL, inbox_prefix=INBOX_PREFIX) as client:
        # JetStream's publish waits for the receipt. If none comes, publish again under the same id: it runs once.
        await client.jetstream().publish(f"{PREFIX}.requests.{TENANT}.{id}", json.dumps(body).encode())
    print(id)


if __name__ == "__main__":
    asyncio.run(main(" ".join(sys.argv[1:]) or "Name three rivers."))
