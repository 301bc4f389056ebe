"""What the pipeline carries when the model costs nothing, and where the CPU time goes."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import _paths  # noqa: F401
import psutil
from driver import measure, over_http, over_nats, print_table
from workloads import MODEL, Case, Workload

from support import tiny
from support.broker import Broker
from support.cluster import STAGES, Cluster
from support.scripted import CostFreeModel

_LETTERS = range(67, 93)


def load_cost_free_model(startup):
    import torch

    torch.set_num_threads(1)
    return CostFreeModel(len(startup.output_format.vocabulary), _LETTERS, page_count=2**18)


def make_workload(streams, tokens):
    bodies = [
        {"messages": [{"role": "user", "content": f"Stream {number}"}], "max_tokens": tokens, "temperature": 0}
        for number in range(streams)
    ]
    return Workload(streams, Case(bodies[0] | {"max_tokens": 1}), list(map(Case, bodies)))


def cpu_s(pids):
    return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1000, help="for each stream")
    parser.add_argument("--gateway", action="store_true", help="ask over HTTP, and not over NATS")
    args = parser.parse_args()
    settings = {"served_model_name": MODEL, "max_num_seqs": args.streams, "storage_size": "8GiB"}
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker")) as broker:
        tiny.build_checkpoint(Path(folder, "model"))
        with Cluster(broker.url, Path(folder, "model"), load_model=load_cost_free_model, **settings) as cluster:
            stages = cluster.start_all(*STAGES, *["gateway"] * args.gateway)
            pids = {name: stage.pid for name, stage in stages.items()}
            pids |= {"broker": broker.process.pid, "client": os.getpid()}
            url = stages["gateway"].ready_line.split()[-1] if args.gateway else None
            connection = over_http(url) if url else over_nats(broker.url, cluster.prefix)
            before, started = cpu_s(pids), time.perf_counter()
            score = measure(connection, make_workload(args.streams, args.tokens))
            seconds, after = time.perf_counter() - started, cpu_s(pids)
    gaps = [f"{score.gaps_ms[int(share * (len(score.gaps_ms) - 1))]:.0f}" for share in (0.5, 0.99, 1)]
    header = ["Streams", "tokens/s", "Median gap, ms", "99th percentile", "Worst"]
    print_table(header, [(str(args.streams), f"{score.tokens_per_s:.0f}", *gaps)])
    print_table(["Process", "Cores"], ((name, f"{(after[name] - before[name]) / seconds:.2f}") for name in pids))


if __name__ == "__main__":
    main()
