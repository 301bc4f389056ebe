"""How long one tenant's requests wait, and how much each stage grows, while another tenant floods the deployment.

The tokenizer is SmolLM2's. The model is scripted and takes 20 ms a step, so the waits are the pipeline's own.
The quiet tenant calls the gateway if the flood does.
It exits 1 if a wait is over 2 s, or a stage grows by over 300 MB.
"""

import argparse
import itertools
import multiprocessing
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import _paths  # noqa: F401
import anyio
import httpx2
import psutil
from driver import print_table
from floods import FLOODS

from headrace import Client
from headrace.stages.checkpoint import Checkpoint
from support import SMOL, faults, tiny
from support.broker import Broker
from support.cluster import STAGES, Cluster
from support.wire import wire_to

_PAUSE_S = 0.25
_MAX_WAIT_S, _MAX_GROWTH_BYTES = 2, 300e6
_WATCHED = (*STAGES, "gateway")
_KEYS = ("flood:flood-key", "quiet:quiet-key")


def load_model(startup):
    model = faults.paced_model(startup, wait_s=0.02, step_tokens=1024)
    model.page_count = 4 * startup.max_model_len // model.page_size + 32_768
    return model


def build_model(folder):
    smol = Checkpoint.open(SMOL, weights=False)
    tiny.build_checkpoint(folder, vocab_size=len(smol.vocabulary), max_position_embeddings=2**18)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol.folder / name, folder)
    shutil.copy(Path(__file__).parents[1] / "examples" / "smollm2-tools.jinja", folder / "chat_template.jinja")


async def start_batches(flood, http, key):
    """Three batches of one file, which is one more than a gateway runs for a tenant."""
    lines = b"\n".join(b'{"url":"%b","body":%b}' % (flood.path.encode(), body) for body in flood.bodies())
    file = (await http.post("/v1/files", files={"file": lines}, data={"purpose": "batch"}, headers=key)).json()
    for _ in range(3):
        asked = {"input_file_id": file["id"], "endpoint": flood.path}
        (await http.post("/v1/batches", json=asked, headers=key)).raise_for_status()


async def send(flood, cluster, url):
    async def post(body):
        with suppress(httpx2.TransportError):  # The gateway may refuse a body before it has read it.
            async with http.stream("POST", flood.path, content=body, headers=key) as reply:
                await (reply.aread() if flood.reads else anyio.sleep_forever())

    limits, key = httpx2.Limits(max_connections=None), {"authorization": "Bearer flood-key"}
    async with (
        wire_to(cluster) as wire,
        httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits) as http,
        anyio.create_task_group() as tasks,
    ):
        if flood.way == "retrievals":
            stored = (await http.post(flood.path, content=next(flood.bodies()), headers=key)).json()["id"]
        if flood.way == "lines":
            await start_batches(flood, http, key)
            await anyio.sleep_forever()
        for body in flood.bodies():
            if flood.way == "retrievals":
                tasks.start_soon(partial(http.get, f"{flood.path}/{stored}", headers=key))
            elif flood.way == "http":
                tasks.start_soon(post, body)
            elif flood.way == "checks":
                await wire.client.publish(f"{wire.prefix}.control.check.flood", body, "_INBOX.unread")
            else:
                await wire.submit(body, tenant="flood")
        await anyio.sleep_forever()


def run_flood(flood, deployment, url):
    anyio.run(send, flood, deployment, url)


@contextmanager
def flooding(flood, cluster, url):
    """The flood comes from a process of its own, so that sending it does not delay the quiet tenant's client."""
    deployment = SimpleNamespace(url=cluster.url, prefix=cluster.prefix)
    process = multiprocessing.get_context("forkserver").Process(target=run_flood, args=(flood, deployment, url))
    process.start()
    try:
        yield
        if not process.is_alive():
            raise SystemExit("the flood's process failed")
    finally:
        process.kill()
        process.join()


async def over_nats(client, body):
    async for event in (await client.submit(body)).events():
        yield event.type == "content"


async def over_http(http, body):
    key = {"authorization": "Bearer quiet-key"}
    async with http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}, headers=key) as reply:
        async for line in reply.aiter_lines():
            yield '"content":' in line


async def first_token_s(ask, number):
    """Every other request has a small schema that no cache holds."""
    schema = {"type": "string", "maxLength": 5 + number}
    body = {"messages": [{"role": "user", "content": f"Hello {number}"}], "max_tokens": 4}
    started = time.perf_counter()
    parts = ask(body | ({"structured_outputs": {"json": schema}} if number % 2 else {}))
    waits = [time.perf_counter() - started async for is_text in parts if is_text]
    if not waits:
        raise SystemExit("the quiet tenant's request got no text")
    return waits[0]


async def measure(flood, cluster, stages, seconds):
    """Returns the quiet tenant's waits, and by how many bytes each stage grew at most."""
    processes, waits = {name: psutil.Process(stage.pid) for name, stage in stages.items()}, []

    async def watch_memory():
        while True:
            for name, process in processes.items():
                peaks[name] = max(peaks[name], process.memory_info().rss)
            await anyio.sleep(0.05)

    url, numbers = stages["gateway"].ready_line.split()[-1], itertools.count()
    async with (
        Client(cluster.url, prefix=cluster.prefix, tenant="quiet") as client,
        httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as http,
        anyio.create_task_group() as tasks,
    ):
        ask = partial(over_nats, client) if flood.way in ("requests", "checks") else partial(over_http, http)
        for _ in range(2):
            await first_token_s(ask, next(numbers))
        before = {name: process.memory_info().rss for name, process in processes.items()}
        peaks, until = dict(before), anyio.current_time() + seconds
        tasks.start_soon(watch_memory)
        with flooding(flood, cluster, url):
            while anyio.current_time() < until:
                await anyio.sleep(_PAUSE_S)
                waits.append(await first_token_s(ask, next(numbers)))
        tasks.cancel_scope.cancel()
    return waits, {name: peaks[name] - before[name] for name in before}


def row_for(flood, folder, seconds):
    settings = {"max_model_len": flood.context, "storage_size": "4GiB", "api_key": _KEYS, "tool_call_parser": "hermes"}
    with (
        tempfile.TemporaryDirectory() as store,
        Broker(Path(store)) as broker,
        Cluster(broker.url, folder, load_model=load_model, **settings) as cluster,
    ):
        waits, growth = anyio.run(measure, flood, cluster, cluster.start_all(*_WATCHED), seconds)
    figures = [f"{sorted(waits)[len(waits) // 2]:.2f}", f"{max(waits):.2f}"]
    figures += [f"{growth[name] / 1e6:.0f}" for name in _WATCHED]
    verdict = "yes" if max(waits) <= _MAX_WAIT_S and max(growth.values()) <= _MAX_GROWTH_BYTES else "NO"
    return flood.about, f"{flood.count:,} {'calls' if flood.way == 'http' else flood.way}", *figures, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("floods", nargs="*", help=f"any of {', '.join(FLOODS)}; by default all")
    parser.add_argument("--seconds", type=float, default=30, help="for each flood")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        build_model(Path(folder))
        growths = [f"{name.capitalize()} grew, MB" for name in _WATCHED]
        header = ["Each body", "Sent", "Median wait, s", "Longest", *growths, "Within the aims"]
        rows = [row_for(FLOODS[name], folder, args.seconds) for name in args.floods or FLOODS]
    print_table(header, rows)
    return any(row[-1] == "NO" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
