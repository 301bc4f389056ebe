"""How throughput grows with decode workers whose step is a fixed wait, and what the other processes pay for it.

    python bench/scaling.py
    python bench/scaling.py --workers 1 2 --tokens 16 --rounds 1 --requests 100    # only to see that it runs

The broker and every stage are real processes. Only the model is replaced, by one that sleeps as a host does while
its GPU works. A run is timed from the first publish to the last result, so it includes filling and draining.
Its figures are in docs/deployment.md.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import _paths  # noqa: F401
import anyio
import psutil

from support.broker import Broker
from support.cluster import Cluster
from support.faults import paced_model
from support.tiny import build_checkpoint
from support.wire import wire_to

TARGET = 0.9
FULL_WORKER_EVENTS_S = 640  # The default 64 streams, ten times a second each.


@dataclass
class Run:
    seconds: float
    events: int
    cpu_s: Counter
    """By stage, and for the broker."""


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*names):
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def cpu_seconds(broker, cluster):
    used = Counter()
    for name, pid in [("broker", broker.process.pid), *((stage.name, stage.pid) for stage in cluster.stages)]:
        used[name] += sum(psutil.Process(pid).cpu_times()[:2])
    return used


async def run(broker, cluster, wire, requests, tokens):
    async def stored_events():
        return (await wire.client.jetstream().stream_info(f"{cluster.prefix}_OUT".upper())).state.messages

    results = await wire.client.subscribe(f"{cluster.prefix}.results.>")
    events, cpu_s, started = await stored_events(), cpu_seconds(broker, cluster), time.perf_counter()
    for number in range(requests):
        await wire.submit({"prompt": f"story {number}", "max_tokens": tokens, "temperature": 0})
    for _ in range(requests):
        result = json.loads((await results.next_msg(120)).data)
        assert result["usage"]["completion_tokens"] == tokens, result
    seconds, cpu_s = time.perf_counter() - started, cpu_seconds(broker, cluster) - cpu_s
    await results.unsubscribe()
    return Run(seconds, await stored_events() - events, cpu_s)


async def grow(broker, model, options):
    """Returns the last run and how many requests it had, and whether every size met the target."""
    load_model = partial(paced_model, wait_s=options.step_ms / 1000)
    with Cluster(broker.url, model, load_model=load_model, max_num_seqs=options.batch, drafts=False) as cluster:
        cluster.start_all("admission", "detokenize")
        print(f"{options.step_ms:g} ms a step, {options.batch} streams a worker, {options.tokens} tokens a request")
        print_head("Decode workers", "Tokens/s", "Share of linear", "Events/s", "Cores used in all")
        running, each, shares = 0, None, []
        async with wire_to(cluster) as wire:
            for workers in sorted(set(options.workers)):
                cluster.start_all(*["decode"] * (workers - running))
                running, requests = workers, workers * options.batch * options.rounds
                await run(broker, cluster, wire, 2 * workers * options.batch, 2)  # A worker's first steps are slow.
                done = await run(broker, cluster, wire, requests, options.tokens)
                rate = requests * options.tokens / done.seconds
                each = each or rate / workers
                shares.append(rate / workers / each)
                events, cores = done.events / done.seconds, done.cpu_s.total() / done.seconds
                print_row(workers, f"{rate:,.0f}", f"{shares[-1]:.1%}", f"{events:,.0f}", f"{cores:.2f}")
    return done, requests, min(shares) >= TARGET


async def cost_of_a_request(broker, model, requests):
    """CPU seconds by process, for a request of one token."""
    with Cluster(broker.url, model, load_model=partial(paced_model, wait_s=0), drafts=False) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            await run(broker, cluster, wire, 50, 1)
            done = await run(broker, cluster, wire, requests, 1)
    return {name: seconds / requests for name, seconds in done.cpu_s.items()}, done.events / requests


async def main(options):
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker")) as broker:
        model = build_checkpoint(Path(folder, "model")).folder
        last, requests, met = await grow(broker, model, options)
        request_s, own_events = await cost_of_a_request(broker, model, options.requests)
    print_head("Process", "Requests/s a core", "Events/s a core", "Full workers a core")
    for name in ("admission", "decode", "detokenize", "broker"):
        # What is left of the largest run once its requests' own cost is taken off. A short run leaves only noise.
        events, cpu_s = last.events - requests * own_events, last.cpu_s[name] - requests * request_s[name]
        rate = events / cpu_s if name != "admission" and min(events, cpu_s) > 0 else 0
        workers = f"{rate / FULL_WORKER_EVENTS_S:.1f}" if rate and name != "decode" else ""
        print_row(name, f"{1 / request_s[name]:,.0f}", f"{rate:,.0f}" if rate else "", workers)
    print(f"\nEvery size reached {TARGET:.0%} of linear: {'yes' if met else 'no'}")
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--step-ms", type=float, default=50)
    parser.add_argument("--batch", type=int, default=8, help="streams a worker")
    parser.add_argument("--tokens", type=int, default=64, help="a request")
    parser.add_argument("--rounds", type=int, default=2, help="how many times over the requests fill the workers")
    parser.add_argument("--requests", type=int, default=1000, help="of one token, to measure what a request costs")
    raise SystemExit(not anyio.run(main, parser.parse_args()))
