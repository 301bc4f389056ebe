"""How often `on_length: "close"` gives a valid answer on real schemas.

    python bench/closing.py SCHEMAS.jsonl

The file has one {"schema": …} a line, as in JSONSchemaBench's maskbench.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import anyio
import jsonschema
import servers
from workloads import MODEL

from headrace import Client


def is_valid(result, schema):
    try:
        jsonschema.validate(json.loads(result.message.content or ""), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return not result.error


async def survey(url, schemas, options):
    counts = Counter()

    async def work(shared):
        for schema in shared:
            body = {"messages": [{"role": "user", "content": "Write an example, as JSON."}], "json_schema": schema}
            body |= {"max_tokens": options.max_tokens, "temperature": 0, "stream": False}
            closed = await (await client.submit(body | {"on_length": "close"})).result(check=False)
            if closed.error and closed.error.param == "max_tokens":
                counts["whose shortest answer does not fit"] += 1
                continue
            counts.update(
                {
                    "that fit": 1,
                    "valid with close": is_valid(closed, schema),
                    "closed early": closed.shortened is not None,
                }
            )
            if not is_valid(closed, schema):
                print(closed.error or closed.message.content[-200:])

    async with Client(url) as client, anyio.create_task_group() as tasks:
        shared = iter(schemas)
        for _ in range(16):
            tasks.start_soon(work, shared)
    print(", ".join(f"{count} {what}" for what, count in counts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    schemas = [json.loads(line)["schema"] for line in options.schemas.read_bytes().splitlines()]
    with servers.headrace(model=options.model) as server:
        anyio.run(survey, server.nats_url, schemas, options)


if __name__ == "__main__":
    main()
