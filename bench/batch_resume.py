"""Kill `headrace batch` halfway through a large file, run it again, and check that each line was answered once.

The model is cost-free, so this exercises the batch and the pipeline alone.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from itertools import takewhile
from pathlib import Path

import _paths  # noqa: F401
import psutil

from headrace import SyncClient
from support.broker import Broker, wait_until
from support.client_commands import HEADRACE, started
from support.cluster import Cluster
from support.faults import instant_model
from support.tiny import build_checkpoint


def tokens_for(row):
    return 1 + row % 7


def write_input(path, count):
    with path.open("w") as file:
        for row in range(count):
            body = {"prompt": f"row {row}", "max_tokens": tokens_for(row), "metadata": {"row": row}}
            print(json.dumps({"custom_id": f"row-{row}", "url": "/v1/completions", "body": body}), file=file)


def run_until(cluster, source, out, lines):
    """Kills the batch once it has written that many lines. Gives its peak resident memory."""
    peak = 0
    with started(cluster, *HEADRACE, "batch", source, "-o", out, stderr=None) as process:
        watched = psutil.Process(process.pid)

        def is_there():
            nonlocal peak
            if process.poll() is not None:
                return True
            peak = max(peak, watched.memory_info().rss)
            return lines is not None and out.exists() and out.read_bytes().count(b"\n") >= lines

        wait_until(is_there, "the batch", seconds=3600)
    return peak


def times_run(cluster):
    with SyncClient(cluster.url, prefix=cluster.prefix) as client:
        last = client.ask({"prompt": "last", "max_tokens": 1}).id
        results = takewhile(lambda result: result.id != last, client.follow_results(replay=True))
        return Counter(result.metadata["row"] for result in results)


def main(count, folder):
    source, out = folder / "in.jsonl", folder / "out.jsonl"
    write_input(source, count)
    model = build_checkpoint(folder / "model", dtype="float32").folder
    with Broker(folder / "broker") as broker, Cluster(broker.url, model, load_model=instant_model) as cluster:
        cluster.start_all()
        first_peak = run_until(cluster, source, out, count // 2)
        at_kill = out.read_bytes().count(b"\n")
        peak = max(first_peak, run_until(cluster, source, out, None))
        runs = times_run(cluster)
    outputs = [json.loads(line) for line in out.read_text().splitlines()]
    got = [
        (each["custom_id"], each["error"] or each["response"]["body"]["usage"]["completion_tokens"]) for each in outputs
    ]
    is_right = got == [(f"row-{row}", tokens_for(row)) for row in range(count)]
    repeated = sum(times > 1 for times in runs.values())
    print(f"killed at {at_kill} of {count} lines; peak memory {peak / 2**20:.0f} MiB")
    print(f"{len(outputs)} output lines, each its own line's answer and in order: {is_right}")
    print(f"the cluster ran {len(runs)} lines, {repeated} of them more than once")
    return is_right and len(runs) == count and not repeated


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(parser.parse_args().lines, Path(folder)))
