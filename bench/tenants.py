"""Many tenants, and a deep backlog, on a broker with default settings and a scripted model.

python bench/tenants.py             10,000 tenants ask once each; then what the broker still holds for them
python bench/tenants.py --backlog   admission starts with 200,000 requests queued, and another tenant asks
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import _paths  # noqa: F401
import anyio
import psutil

from headrace import Client
from support import faults
from support.broker import Broker
from support.cluster import Cluster
from support.tiny import build_checkpoint
from support.wire import eventually, wire_to

BODY = {"prompt": "hello", "max_tokens": 2}
PATIENCE_S = 60


async def consumers_of(wire):
    """All but the one through which the cleaner reads the request logs, however many tenants there are."""
    infos = await wire.client.jetstream(timeout=30).streams_info()
    return sum(max(info.state.consumer_count - info.config.name.endswith("_TOKENS"), 0) for info in infos)


async def many_tenants(broker, cluster, options):
    stages, endings, peak = cluster.start_all(), Counter(), 0
    room = anyio.Semaphore(options.at_once)

    async def note(message):
        endings[json.loads(message.data)["finish_reason"]] += 1
        room.release()

    async with wire_to(cluster) as wire:
        await wire.client.subscribe(f"{wire.prefix}.results.>", cb=note)
        started = time.monotonic()
        for number in range(options.tenants + options.at_once):
            with anyio.fail_after(PATIENCE_S):
                await room.acquire()
            if number < options.tenants:
                await wire.submit(BODY, tenant=f"tenant{number}")
            if number % 200 == 0:
                peak = max(peak, await consumers_of(wire))
        print(f"{dict(endings)} in {time.monotonic() - started:.0f} s, with at most {peak} consumers")
        pids = {name: stage.pid for name, stage in stages.items()} | {"broker": broker.process.pid}
        for name, each in ((name, psutil.Process(pid)) for name, pid in pids.items()):
            print(f"{name}: {each.memory_info().rss / 1e6:.0f} MB resident, {sum(each.cpu_times()[:2]):.0f} s of CPU")

        async def all_are_gone():
            await anyio.sleep(1)
            return not await consumers_of(wire)

        started = time.monotonic()
        await eventually(all_are_gone, "the idle tenants' consumers to go")
    print(f"no consumer is left {time.monotonic() - started:.0f} s later")
    return endings != {"length": options.tenants}


async def backlog(_, cluster, options):
    cluster.start_all("decode", "detokenize")
    async with wire_to(cluster) as wire, Client(cluster.url, prefix=cluster.prefix, tenant="chat") as client:
        for number in range(options.queued):
            if number % 1000 == 999:
                await wire.submit(BODY, f"r{number}", "bulk")
            else:
                await wire.client.publish(f"{wire.prefix}.requests.bulk.r{number}", json.dumps(BODY).encode())
        await anyio.to_thread.run_sync(cluster.start, "admission")
        waits = []
        for _ in range(40):
            started = time.monotonic()
            await client.ask(BODY)
            waits.append(time.monotonic() - started)
            await anyio.sleep(0.25)
        left = (await client.status()).queues["admission"]
    print(f"the first chat took {waits[0]:.2f} s, and the slowest of 40 took {max(waits):.2f} s; {left:,} still wait")
    return max(waits) > 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=100, help="how many tenants have a request under way")
    parser.add_argument("--backlog", action="store_true")
    parser.add_argument("--queued", type=int, default=200_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder) / "broker") as broker:
        model = build_checkpoint(Path(folder) / "model").folder
        with Cluster(broker.url, model, load_model=faults.instant_model, storage_size="8GiB") as cluster:
            return anyio.run(backlog if options.backlog else many_tenants, broker, cluster, options)


if __name__ == "__main__":
    sys.exit(main())
