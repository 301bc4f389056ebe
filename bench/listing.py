"""How long the console's list of requests takes, with 100,000 results stored."""

import tempfile
import time

import _paths  # noqa: F401
import anyio
from driver import print_table

from headrace.pipeline.gateway.console.listing import Query, ended_requests
from headrace.schemas.events import Usage
from headrace.schemas.results import Message
from support.broker import Broker
from support.streams import header_of, request_log_of, streams_on

RESULTS = 100_000
QUERIES = {
    "The newest page": {},
    "A page in the middle": {"cursor": RESULTS // 2},
    "A whole id": {"id": "r50000", "limit": 1},
    "An outcome that none has": {"outcome": "cancelled"},
}


async def measure(url):
    async def store_some():
        for number in numbers:
            result = request_log_of(streams).result(header_of(f"r{number}"), None, "stop", None, Usage(), answer)
            await streams.results.add(streams.results.subject("t", result.id), result.encode())

    numbers, answer, rows = iter(range(RESULTS)), Message(content="word " * 80), []
    async with streams_on(url, 2**30) as streams:
        async with anyio.create_task_group() as tasks:
            for _ in range(64):
                tasks.start_soon(store_some)
        for name, asked in QUERIES.items():
            started, calls, query = time.perf_counter(), 1, {"limit": 25} | asked
            while not (page := await ended_requests(streams, Query("t", **query))).data and page.next:
                calls, query["cursor"] = calls + 1, page.next
            rows.append((name, str(calls), f"{1000 * (time.perf_counter() - started):.0f}"))
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        print_table(["Asked for", "Calls", "ms"], anyio.run(measure, broker.url))
