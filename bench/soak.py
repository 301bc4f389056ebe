"""Steady streamed traffic on small storage. It exits 1 if a request or health fails, or memory or disk keeps growing.

The model is scripted. Nothing but their age removes results, so the disk can level off only in a run that lasts at
least twice `--results-retention`.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import _paths  # noqa: F401
import anyio
import psutil

from headrace import Client
from support import faults
from support.broker import Broker
from support.cluster import Cluster
from support.tiny import build_checkpoint

ANSWER_TOKENS = 500
SAMPLES = 20
# The most by which the last quarter's peak may exceed the peak before it: a share of that, and some megabytes.
GROWTH, SLACK_MB = 0.1, 10


def disk_mb(folder):
    total = 0
    for path in folder.rglob("*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total / 1e6


def still_growing(samples):
    """The names of the figures that have not levelled off."""
    before, last = samples[: -len(samples) // 4], samples[-len(samples) // 4 :]
    peaks = {name: [max(sample[name] for sample in part) for part in (before, last)] for name in samples[0]}
    return [name for name, (earlier, later) in peaks.items() if later > earlier * (1 + GROWTH) + SLACK_MB]


async def soak(broker, cluster, options):
    processes = {name: psutil.Process(stage.pid) for name, stage in cluster.start_all().items()}
    processes["broker"] = psutil.Process(broker.process.pid)
    requests = options.tokens // ANSWER_TOKENS
    numbers, endings, samples, unhealthy, started = iter(range(requests)), Counter(), [], [], time.monotonic()

    async def ask_forever():
        for number in numbers:
            handle = await client.submit({"prompt": f"story {number}", "max_tokens": ANSWER_TOKENS, "temperature": 0})
            result = await handle.result(timeout=120, check=False)
            endings[result.error.code if result.error else result.finish_reason] += 1

    async def sample():
        status = await client.status()
        unhealthy.extend(each.message for each in status.alarms if each.blocking)
        sizes = {name: process.memory_info().rss / 1e6 for name, process in processes.items()}
        samples.append(sizes | {"disk": disk_mb(broker.folder)})
        stored = {kind: status.storage[kind].bytes / 1e6 for kind in ("tokens", "out", "results")}
        figures = ", ".join(f"{name} {mb:.0f}" for name, mb in (samples[-1] | stored).items())
        print(f"{endings.total() * ANSWER_TOKENS:>10,} tokens, {time.monotonic() - started:4.0f} s, MB: {figures}")

    async with Client(cluster.url, prefix=cluster.prefix) as client, anyio.create_task_group() as tasks:
        for _ in range(options.streams):
            tasks.start_soon(ask_forever)
        for step in range(1, SAMPLES + 1):
            while endings.total() < requests * step // SAMPLES:  # noqa: ASYNC110
                await anyio.sleep(0.2)
            await sample()
    growing = still_growing(samples)
    print(f"endings: {dict(endings)}; unhealthy: {unhealthy or 'never'}; still growing: {growing or 'nothing'}")
    return bool(endings.keys() != {"length"} or unhealthy or growing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=30_000_000)
    parser.add_argument("--streams", type=int, default=100, help="requests at a time")
    parser.add_argument("--step-ms", type=float, default=5, help="how long the model waits in each step")
    parser.add_argument("--storage-size", default="128MiB")
    parser.add_argument("--results-retention", default="5m")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    settings = {name: getattr(options, name) for name in ("storage_size", "results_retention")}
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder) / "broker") as broker:
        model = build_checkpoint(Path(folder) / "model").folder
        load_model = partial(faults.paced_model, wait_s=options.step_ms / 1000)
        with Cluster(broker.url, model, load_model=load_model, drafts=False, **settings) as cluster:
            return anyio.run(soak, broker, cluster, options)


if __name__ == "__main__":
    sys.exit(main())
