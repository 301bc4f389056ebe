"""Replaces two of each of release 1's stages with today's, one at a time and under load. It exits 1 on any violation.

Release 1 comes from the git history. The seed fixes the requests, and the order in which the stages are replaced. Every
tenth request is sent again some seconds later, as a publisher does that has missed its receipt.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import _paths  # noqa: F401
import anyio
from chaos import consume_results, id_of, make_bodies, replay, run_without_faults, tenant_of, wait_for_results
from checker import Evidence, violations

from support import faults
from support.broker import Broker
from support.cluster import STAGES, Cluster
from support.installed import in_the_background
from support.tiny import build_checkpoint
from support.wire import wire_to
from upgrade.record_release_1 import unpack_release_1

REQUESTS_A_SECOND = 25
# By then today's stages would have deleted the request's log.
RETRY_AFTER_S = 14.0
# It runs on release 1's own `support`.
OLD_STAGE = """
import json, sys
from support import cluster, faults
cluster._run(sys.argv[1], cluster.Settings(**json.loads(sys.argv[2])), faults.paced_model, None, sys.stdout)
"""


async def unbroken_texts(broker, model, bodies):
    with Cluster(broker.url, model, load_model=faults.instant_model) as calm:
        calm.start_all()
        async with wire_to(calm) as wire:
            await run_without_faults(wire, bodies)
            return {id: result["message"]["content"] or "" for id, (result,) in (await replay(wire, "results")).items()}


async def upgrade(cluster, old_stages, evidence, bodies, interval_s):
    ended, run_again = set(), set()

    async def hear(message):
        evidence.heard[id_of(message)].append(json.loads(message.data))

    async def note_claim(message):
        if id_of(message) in ended and b'"type":"claim"' in message.data:
            run_again.add(id_of(message))

    async def note_ending(message):
        ended.add(id_of(message))

    async def submit(id, after_s):
        await anyio.sleep(after_s)
        await wire.submit(bodies[id], id, tenant_of(id))
        evidence.bodies[id] = bodies[id]

    async def submit_until_upgraded():
        for number, id in enumerate(bodies):
            if not old_stages:
                return
            for after_s in (0,) if number % 10 else (0, RETRY_AFTER_S):
                load.start_soon(submit, id, after_s)
            await anyio.sleep(1 / REQUESTS_A_SECOND)
        raise SystemExit("the requests ran out before the last stage was replaced")

    async with wire_to(cluster) as wire:
        for log, take in (("out", hear), ("tokens", note_claim), ("results", note_ending)):
            await wire.client.subscribe(f"{wire.prefix}.{log}.>", cb=take)
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(consume_results, wire, evidence, lambda: True)
            async with anyio.create_task_group() as load:
                load.start_soon(submit_until_upgraded)
                while old_stages:
                    await anyio.sleep(interval_s)
                    name, process = old_stages[0]
                    process.send_signal(signal.SIGTERM)
                    await anyio.to_thread.run_sync(process.wait)
                    await anyio.to_thread.run_sync(cluster.launch(name).wait_ready)
                    workers = (await wire.control("status"))["workers"]
                    print(f"replaced {name}: {len(evidence.bodies)} sent, {len(workers)} workers", flush=True)
                    del old_stages[0]
            await wait_for_results(evidence, len(evidence.bodies))
            await anyio.sleep(3)  # Time for a second ending, if one is coming.
            watchers.cancel_scope.cancel()
        evidence.replayed, evidence.stored_results = await replay(wire, "out"), await replay(wire, "results")
    return [("run again after its ending", id) for id in run_again]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=1600, help="at most")
    parser.add_argument("--interval", type=float, default=4, help="seconds between replacements")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, evidence = random.Random(options.seed), Evidence()
    bodies = make_bodies(rng, options.requests)
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker")) as broker, ExitStack() as stack:
        model = build_checkpoint(Path(folder, "model")).folder
        evidence.unbroken_text = anyio.run(unbroken_texts, broker, model, bodies)
        cluster = stack.enter_context(Cluster(broker.url, model, load_model=faults.paced_model))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, unpack_release_1(folder)))}
        old_stages = []
        for name in rng.sample(STAGES * 2, 2 * len(STAGES)):
            command = [sys.executable, "-P", "-c", OLD_STAGE, name, json.dumps(cluster.settings)]
            old_stages.append(
                (name, stack.enter_context(in_the_background(command, env=environment, stdout=subprocess.PIPE)))
            )
        for name, process in old_stages:
            assert process.stdout.readline().startswith(b"ready"), f"release 1's {name} did not start"
        repeated = anyio.run(upgrade, cluster, old_stages, evidence, bodies, options.interval)
    endings = Counter(
        each.get("error", {}).get("code", each["finish_reason"]) for each, *_ in evidence.stored_results.values()
    )
    found = Counter(kind for kind, _ in [*violations(evidence), *repeated])
    print(f"endings: {dict(endings)}\nviolations: {dict(found) or 'none'}")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
