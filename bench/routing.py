"""What routing by prefix gains for conversations, and what it costs when everybody shares one instruction.

The broker and the stages are real. The model waits, as a GPU's host does: 20 ms a step, and 0.25 ms a token in it.
"""

import argparse
import random
import statistics
import string
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import _paths  # noqa: F401
import anyio
from driver import print_table

from headrace import Client
from support.broker import Broker
from support.cluster import Cluster
from support.faults import paced_model
from support.scripted import CostFreeModel
from support.tiny import build_checkpoint

STEP_S, TOKEN_S, STEP_TOKENS = 0.02, 0.00025, 512
PAGE_TOKENS = 16
ANSWER = {"max_tokens": 32, "temperature": 0}
STREAMS_A_WORKER = 8


class WaitingModel(CostFreeModel):
    def forward(self, rows):
        self.wait_s = STEP_S + TOKEN_S * sum(len(row.tokens) for row in rows)
        return super().forward(rows)


def text(rng, tokens):
    return "".join(rng.choices(string.digits, k=tokens))  # The tiny tokenizer has a token for each digit.


@contextmanager
def fleet(broker, model, workers, **settings):
    load_model = partial(paced_model, step_tokens=STEP_TOKENS, kind=WaitingModel)
    with Cluster(broker.url, model, load_model=load_model, drafts=False, **settings) as cluster:
        cluster.start_all("admission", "detokenize", *["decode"] * workers)
        yield cluster


async def conversations(cluster, options):
    """For each turn but the first: whether the whole turn before it was cached, and its time to the first token."""
    later_turns = []

    async def converse(rng):
        await anyio.sleep(rng.uniform(0, 8))
        prompt, known = text(rng, options.document), None
        for _ in range(options.turns):
            result = await client.ask({"prompt": prompt} | ANSWER)
            if known:
                later_turns.append((result.usage.cached_tokens > known - PAGE_TOKENS, result.timings.first_token_ms))
            prompt, known = prompt + result.message.content + text(rng, 60), result.usage.prompt_tokens
            await anyio.sleep(rng.uniform(0.2, 1))

    async def user(number):
        rng = random.Random(f"{options.seed} {number}")
        for _ in range(2):
            await converse(rng)

    async with Client(cluster.url, prefix=cluster.prefix) as client, anyio.create_task_group() as tasks:
        for number in range(options.users):
            tasks.start_soon(user, number)
    found, waits = zip(*later_turns, strict=True)
    return statistics.mean(found), statistics.median(waits), statistics.mean(waits)


async def shared_instruction(cluster, streams, options):
    """Requests a second, and the busiest worker's share of them."""
    rng = random.Random(options.seed)
    instruction = text(rng, 1000)

    async def ask(count):
        for _ in range(count):
            await client.ask({"prompt": instruction + text(rng, 40)} | ANSWER)

    async def handled():
        await anyio.sleep(1.2)  # Until the next heartbeat.
        return Counter({each.worker: each.handled for each in (await client.status()).workers if each.load})

    async with Client(cluster.url, prefix=cluster.prefix) as client:
        await ask(1)  # One worker has the instruction, and the others do not.
        before, started = await handled(), time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(streams):
                tasks.start_soon(ask, options.rounds)
        seconds, counts = time.perf_counter() - started, await handled() - before
    return streams * options.rounds / seconds, max(counts.values()) / counts.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--users", type=int, default=16, help="each holds two conversations")
    parser.add_argument("--document", type=int, default=3000, help="tokens that open a conversation")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=12, help="requests of each stream with the shared instruction")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker")) as broker:
        model = build_checkpoint(Path(folder, "model"), max_position_embeddings=32768).folder
        turns, rates = {}, {}
        for name, is_on in (("Off", False), ("On", True)):
            with fleet(broker, model, options.workers, prefix_routing=is_on) as cluster:
                turns[name] = anyio.run(conversations, cluster, options)
        for workers in (1, options.workers):
            with fleet(broker, model, workers) as cluster:
                rates[workers] = anyio.run(shared_instruction, cluster, workers * STREAMS_A_WORKER, options)
    print_table(
        ["Routing", "Later turns that found their prefix", "First token, ms: median", "Mean"],
        ((name, f"{found:.0%}", f"{median:.0f}", f"{mean:.0f}") for name, (found, median, mean) in turns.items()),
    )
    linear = {workers: rate / workers / rates[1][0] for workers, (rate, _) in rates.items()}
    print_table(
        ["Workers", "Requests/s with one instruction", "Share of linear", "The busiest worker's share"],
        ((str(count), f"{rate:.1f}", f"{linear[count]:.0%}", f"{most:.0%}") for count, (rate, most) in rates.items()),
    )
    return not (turns["On"][0] >= 0.9 and turns["Off"][1] >= 3 * turns["On"][1] and linear[options.workers] >= 0.9)


if __name__ == "__main__":
    sys.exit(main())
