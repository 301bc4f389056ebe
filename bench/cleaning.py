"""How fast the one cleaner of a deployment deletes the logs of ended requests, and what that costs the broker."""

import tempfile
import time

import _paths  # noqa: F401
import anyio
import psutil
from driver import print_table

from headrace.pipeline.storage import cleaner
from headrace.schemas.tokens import End, Tokens
from support.broker import Broker
from support.streams import header_of, request_log_of, start, streams_on

REQUESTS, RECORDS, AT_ONCE = 1000, 80, 64


async def write_request(streams, header):
    state, log = await start(streams, header, "text"), request_log_of(streams)
    for _ in range(RECORDS):
        await log.append(log.subject(header), state, Tokens(run=header.run, owner="w", ids=(1, 2, 3, 4, 5)))
    await log.append(log.subject(header), state, End(run=header.run, reason="stop", decoded=True))
    await log.end(header, "detokenize")


async def measure(broker):
    async def write_some():
        for number in numbers:
            await write_request(streams, header_of(f"r{number}"))

    async def stored():
        return (await streams.tokens.info())["state"]["messages"]

    def clocks():
        return time.perf_counter(), time.process_time(), sum(psutil.Process(broker.process.pid).cpu_times()[:2])

    numbers, cleaner._GRACE_S = iter(range(REQUESTS)), 0
    async with streams_on(broker.url, 2**31) as streams:
        async with anyio.create_task_group() as tasks:
            for _ in range(AT_ONCE):
                tasks.start_soon(write_some)
        count, cleaning, before = await stored(), cleaner.Cleaning(streams, drops_events=True), clocks()
        while await stored():
            await cleaning.step()
        return [f"{count / (now - then):,.0f}" for now, then in zip(clocks(), before, strict=True)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        header = ["Messages deleted a second", "For a core of the cleaner", "For a core of the broker"]
        print_table(header, [anyio.run(measure, broker)])
