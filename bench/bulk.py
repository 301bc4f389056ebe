"""The largest inputs, on a scripted model, with the peak memory of the process that carries them.

python bench/bulk.py batch      50,000 lines and 200 MB through /v1/batches; the gateway is killed halfway
python bench/bulk.py extract    100,000 rows through `headrace extract`, and a tenth as many to compare
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import _paths  # noqa: F401
import openai
import psutil

from support import faults
from support.broker import Broker
from support.client_commands import environment_for
from support.cluster import Cluster
from support.http import base_url
from support.tiny import build_checkpoint


def client_of(gateway):
    return openai.OpenAI(base_url=f"{base_url(gateway)}/v1", api_key="unused")


def peak_mb(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def batch(cluster, folder, options):
    lines, path = options.count or 50_000, folder / "in.jsonl"
    with path.open("w") as file:
        for number in range(lines):
            body = {"prompt": f"story {number}", "max_tokens": 2, "user": "x" * 4050}
            file.write(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}) + "\n")
    gateway, started = cluster.start("gateway"), time.monotonic()
    client, idle_mb, first_mb = client_of(gateway), psutil.Process(gateway.pid).memory_info().rss / 1e6, None
    with path.open("rb") as file:
        uploaded = client.files.create(file=file, purpose="batch")
    print(f"uploaded {uploaded.bytes / 1e6:.0f} MB in {time.monotonic() - started:.0f} s")
    state = client.batches.create(input_file_id=uploaded.id, endpoint="/v1/completions", completion_window="24h")
    while state.status not in ("completed", "failed"):
        time.sleep(1)
        state = client.batches.retrieve(state.id)
        if first_mb is None and state.request_counts.completed > lines // 2:
            first_mb = peak_mb(gateway.pid)
            gateway.kill()
            client = client_of(gateway := cluster.start("gateway"))
    answers = Counter(json.loads(line)["custom_id"] for line in client.files.content(state.output_file_id).iter_lines())
    print(f"{state.status} after {time.monotonic() - started:.0f} s: {state.request_counts}")
    print(f"gateway: {idle_mb:.0f} MB idle, {first_mb:.0f} at its peak, and its successor {peak_mb(gateway.pid):.0f}")
    return answers != Counter(map(str, range(lines)))


def extract(cluster, folder, options):
    (folder / "schema.json").write_text(json.dumps({"properties": {"a": {"type": "boolean"}}, "required": ["a"]}))
    command = [sys.executable, "-P", "-m", "headrace", "extract", "in.csv", "--schema", "schema.json", "-o", "out.csv"]
    for rows in ((options.count or 100_000) // 10, options.count or 100_000):
        with (folder / "in.csv").open("w") as file:
            file.write("id,note,text\n")
            file.writelines(f"{at:07},{'x' * 1000},guest {at % (options.distinct or rows)}\n" for at in range(rows))
        started, process = time.monotonic(), subprocess.Popen(command, cwd=folder, env=environment_for(cluster))
        peak = 0
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with suppress(IndexError):
                peak = peak_mb(process.pid)
            time.sleep(0.05)
        print(f"{rows:,} rows in {time.monotonic() - started:.0f} s, with a peak of {peak:.0f} MB")
        with (folder / "out.csv").open(newline="") as file:
            if process.wait() or [int(row["id"]) for row in csv.DictReader(file)] != list(range(rows)):
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("batch", "extract"))
    parser.add_argument("--count", type=int, help="lines or rows")
    parser.add_argument("--distinct", type=int, help="how many different documents the rows hold; each is asked once")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder) / "broker") as broker:
        model = build_checkpoint(Path(folder) / "model").folder
        with Cluster(broker.url, model, load_model=faults.instant_model, storage_size="8GiB") as cluster:
            cluster.start_all()
            return (batch if options.what == "batch" else extract)(cluster, Path(folder), options)


if __name__ == "__main__":
    sys.exit(main())
