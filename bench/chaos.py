"""Requests under random faults, judged from outside.

    python bench/chaos.py                   2,000 requests under 50 faults; exits 1 on any violation
    python bench/chaos.py --cluster         on three brokers, with leader kills, silent links, full disks and hangs too
    python bench/chaos.py --no-fencing      the same with the fences removed; exits 1 if the checker finds nothing
    python bench/chaos.py --memory          20,000 requests without faults, and each stage's memory along the way

Two of each stage run on a model that waits 5 ms a step and whose text depends on the request alone, so a run
without faults says what every answer must be. The seed fixes the requests and the faults, though not their timing.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import _paths  # noqa: F401
import anyio
import nats.errors
import nats.js.api
import nats.js.errors
import psutil
from checker import Evidence, violations
from injector import ON_A_CLUSTER, ON_ONE_BROKER, FaultInjector

from support import faults
from support.broker import Broker, broker_cluster
from support.cluster import Cluster
from support.tiny import build_checkpoint
from support.wire import wire_to

LEASE_S = 2
STEP_TIMEOUT_S = 4
FAULT_INTERVAL_S = 2.0
ANSWER_TOKENS = (100, 300)
# Further requests repeat these bodies, so that the run without faults need not be as long.
DISTINCT_BODIES = 2000
# This many conversations take turns. It is a multiple of the tenants, so that each conversation stays with one.
CONVERSATIONS = 24
# The run gives up on the requests that are left once no result has come for this long.
PATIENCE_S = 90
UNMENDED = "not mended in time"
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "maxLength": 60},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
    },
    "required": ["word", "tags"],
    "additionalProperties": False,
}


def make_bodies(rng, count, answer_tokens=ANSWER_TOKENS):
    constraints = [None, None, {"json": SCHEMA}, {"json": SCHEMA}, {"regex": "[a-z]{40,90}!"}]
    bodies = {}
    for number in range(count):
        if number >= DISTINCT_BODIES:
            bodies[f"r{number}"] = bodies[f"r{number % DISTINCT_BODIES}"]
            continue
        constraint = {"grammar": "root ::= missing"} if rng.random() < 0.02 else rng.choice(constraints)
        # Four requests share an opening, like a conversation's turns. They come far enough apart to be routed.
        conversation = number // (4 * CONVERSATIONS) * CONVERSATIONS + number % CONVERSATIONS
        body = {
            "prompt": f"{conversation:04}" * 20 + "x" * rng.randint(1, 120),
            "max_tokens": rng.randint(*answer_tokens),
            "priority": rng.randint(-1, 1),
        }
        body |= rng.choice([{"temperature": 0}, {"temperature": 1, "seed": number}])
        bodies[f"r{number}"] = json.dumps(body | ({"structured_outputs": constraint} if constraint else {})).encode()
    return bodies


def tenant_of(id):
    return f"tenant{int(id[1:]) % 3}"


def id_of(message):
    return message.subject.rpartition(".")[2]


async def replay(wire, log):
    """Everything in a public stream, by id."""
    jetstream, found = wire.client.jetstream(timeout=30), Evidence().replayed
    count = (await jetstream.stream_info(f"{wire.prefix}_{log}".upper())).state.messages
    everything = await jetstream.subscribe(f"{wire.prefix}.log.{log}.>", ordered_consumer=True)
    for _ in range(count):
        message = await everything.next_msg(60)
        found[id_of(message)].append(json.loads(message.data))
    await everything.unsubscribe()
    return found


async def results_so_far(wire):
    return (await wire.client.jetstream(timeout=30).stream_info(f"{wire.prefix.upper()}_RESULTS")).state.messages


async def run_without_faults(wire, bodies, on_progress=lambda done: None):
    ids, sent = list(bodies), 0
    while (done := await results_so_far(wire)) < len(ids):
        on_progress(done)
        for id in ids[sent : done + 300]:
            await wire.submit(bodies[id], id, tenant_of(id))
            sent += 1
        await anyio.sleep(0.1)


async def consume_results(wire, evidence, online):
    config = nats.js.api.ConsumerConfig(ack_wait=5)
    consumer = await wire.client.jetstream().pull_subscribe(f"{wire.prefix}.log.results.>", "checker", config=config)
    while True:
        with suppress(TimeoutError, nats.errors.Error):
            for message in await consumer.fetch(100, timeout=1) if online() else ():
                evidence.consumed_results[id_of(message)].append(json.loads(message.data))
                await message.ack()
        await anyio.sleep(0.1)


@dataclass
class Report:
    evidence: Evidence
    faults: Counter
    routed: int
    """How many requests preferred a decode worker. A live subscription counts them, so it may miss some."""
    deaths: list[str]

    @property
    def takeovers(self):
        """How many requests changed decode workers."""
        return sum("takeovers" in result for results in self.evidence.stored_results.values() for result in results[:1])

    @property
    def endings(self):
        firsts = [results[0] for results in self.evidence.stored_results.values() if results]
        return Counter(each.get("error", {}).get("code", each["finish_reason"]) for each in firsts)


async def wait_for_results(evidence, count):
    done, progressed_at = 0, anyio.current_time()
    while done < count and anyio.current_time() - progressed_at < PATIENCE_S:
        await anyio.sleep(0.2)
        if (now_done := sum(map(bool, evidence.consumed_results.values()))) > done:
            done, progressed_at = now_done, anyio.current_time()


async def report_unanswered(wire, evidence):
    """Which streams hold each request that has no result. That tells a stuck one from one that the broker lost."""
    places, found = {"requests": "requests", "jobs": "job", "tokens": "log.tokens", "out": "log.out"}, defaultdict(list)
    for id in (id for id in evidence.bodies if not evidence.stored_results[id]):
        held_in = [
            name for name, root in places.items() if await wire._get(name, f"{wire.prefix}.{root}.{tenant_of(id)}.{id}")
        ]
        found[", ".join(held_in) or "no stream"].append(id)
    for held_in, ids in found.items():
        print(f"{len(ids)} without a result are in {held_in}: {' '.join(ids[:30])}")
    if found:
        print("queues:", (await wire.control("status"))["queues"], flush=True)


async def until_stored(publish, *arguments):
    """A broker whose disk is full refuses the message, and a service would then send it again."""
    with anyio.fail_after(PATIENCE_S):
        while True:
            with suppress(nats.js.errors.APIError):
                return await publish(*arguments)
            await anyio.sleep(0.2)


async def run_with_faults(brokers, cluster, evidence, bodies, options):
    rng, queued = random.Random(options.seed), Counter()
    duration_s = options.faults * options.interval
    prepare = faults.remove_fences if options.no_fencing else faults.delete_logs_at_once
    injector, weights = FaultInjector(brokers, cluster, prepare), ON_A_CLUSTER if len(brokers) > 1 else ON_ONE_BROKER
    # Decode and detokenize hold requests the longest, so they are harmed the most.
    replica_weights = [1, 1, 4, 3] * 2
    kinds = rng.choices(list(weights), list(weights.values()), k=options.faults)
    plan = [(kind, rng.choices(range(8), replica_weights)[0], rng.uniform(0.5, 2.5) * LEASE_S) for kind in kinds]
    evidence.cancelled = set(rng.sample(list(bodies)[CONVERSATIONS:], len(bodies) // 50))

    async def hear(message):
        evidence.heard[id_of(message)].append(json.loads(message.data))

    async def count_routed(message):
        queued["routed" if ".to-" in message.subject else "shared"] += 1

    async def submit_all():
        later = list(bodies)[CONVERSATIONS:]
        for number, id in enumerate(later):
            await anyio.sleep_until(started + duration_s * number / len(later))
            await until_stored(wire.submit, bodies[id], id, tenant_of(id))
            evidence.bodies[id] = bodies[id]
            if id in evidence.cancelled:
                load.start_soon(cancel_soon, id)

    async def inject(*fault):
        try:
            await injector.inject(*fault)
        except AssertionError as error:  # A broker or a stage did not come back in time. The requests are still judged.
            print(f"after the fault {fault[0]}: {error}", flush=True)
            injector.injected[UNMENDED] += 1

    async def cancel_soon(id):
        await anyio.sleep(0.4)
        await until_stored(wire.cancel, id, tenant_of(id))

    async with AsyncExitStack() as stack:
        await injector.start_stages(stack)
        wire = await stack.enter_async_context(wire_to(cluster))
        await wire.client.subscribe(f"{wire.prefix}.out.>", cb=hear)
        await wire.client.subscribe(f"{wire.prefix}.wake.work.decode.>", cb=count_routed)
        # The first turns come before the faults. Otherwise, on a busy machine, those would hit stages with no work yet.
        evidence.bodies |= islice(bodies.items(), CONVERSATIONS)
        with anyio.move_on_after(PATIENCE_S):
            await run_without_faults(wire, evidence.bodies)
        started = anyio.current_time()
        async with anyio.create_task_group() as watchers:
            watchers.start_soon(
                consume_results, wire, evidence, lambda: not 0.3 < (anyio.current_time() - started) / duration_s < 0.7
            )
            async with anyio.create_task_group() as load:
                load.start_soon(submit_all)
                for number, fault in enumerate(plan, 1):
                    await anyio.sleep(options.interval)
                    load.start_soon(inject, *fault)
                    if number % 10 == 0:
                        print(f"{number} faults, {len(evidence.bodies)} sent, {queued.total()} queued", flush=True)
            print(f"the faults were over after {anyio.current_time() - started:.0f} s", flush=True)
            await wait_for_results(evidence, len(bodies))
            await anyio.sleep(3 * LEASE_S)  # Time for a second ending, if one is coming.
            watchers.cancel_scope.cancel()
        evidence.replayed, evidence.stored_results = await replay(wire, "out"), await replay(wire, "results")
        await report_unanswered(wire, evidence)
        return Report(evidence, injector.injected, queued["routed"], injector.deaths())


async def run(brokers, model, options):
    """The same requests without faults and then with them. `make test` runs a short one."""
    bodies, evidence = make_bodies(random.Random(options.seed), options.requests, options.answer_tokens), Evidence()
    settings = {"lease": LEASE_S, "storage_size": "4GiB", "nats_wait": 60, "log_level": "error"}
    url = ",".join(broker.url for broker in brokers)
    with Cluster(url, model, load_model=faults.instant_model, **settings) as calm:
        calm.start_all()
        async with wire_to(calm) as wire:
            await run_without_faults(wire, dict(islice(bodies.items(), DISTINCT_BODIES)))
            results = await replay(wire, "results")
            texts = {bodies[id]: result["message"]["content"] or "" for id, (result,) in results.items()}
            evidence.unbroken_text = {id: texts[body] for id, body in bodies.items()}
            for stage in calm.stages:
                stage.kill()
            jetstream = wire.client.jetstream(timeout=30)
            for stream in await jetstream.streams_info():  # A broker that restarts would have to read them too.
                await jetstream.delete_stream(stream.config.name)
    settings |= {"replicas": len(brokers), "data_dir": brokers[0].folder, "step_timeout": STEP_TIMEOUT_S}
    with Cluster(url, model, load_model=faults.model_that_hangs_on_demand, **settings) as cluster:
        return await run_with_faults(brokers, cluster, evidence, bodies, options)


async def chaos(brokers, model, options):
    report = await run(brokers, model, options)
    evidence = report.evidence
    print("faults:", dict(sorted(report.faults.items())))
    print("requests that changed decode workers:", report.takeovers)
    print("requests that were routed by prefix:", report.routed)
    print("endings:", dict(report.endings))
    stored, heard = (sum(map(len, events.values())) for events in (evidence.replayed, evidence.heard))
    print(f"events: {stored} stored, {heard} heard live")
    found = Counter(kind for kind, _ in violations(evidence))
    print("violations:", dict(found) or "none")
    print("stages that died by themselves:", report.deaths or "none")
    return bool(found) != options.no_fencing or UNMENDED in report.faults or bool(report.deaths)


async def memory(brokers, model, options):
    (broker,) = brokers
    bodies = make_bodies(random.Random(options.seed), 10 * options.requests)
    with Cluster(broker.url, model, load_model=faults.instant_model, storage_size="8GiB", log_level="error") as cluster:
        processes = {name: psutil.Process(stage.pid) for name, stage in cluster.start_all().items()}
        processes["nats-server"] = psutil.Process(broker.process.pid)
        marks, started = [options.requests * share for share in (1, 2, 5, 10)], time.monotonic()

        def report(done):
            if marks and done >= marks[0]:
                sizes = ", ".join(f"{name} {each.memory_info().rss / 1e6:.0f}" for name, each in processes.items())
                print(f"after {marks.pop(0):>6} requests, {time.monotonic() - started:.0f} s, resident MB: {sizes}")

        async with wire_to(cluster) as wire:
            await run_without_faults(wire, bodies, report)
            report(len(bodies))
            print(
                "stored bytes a request:",
                {kind: use["bytes"] // len(bodies) for kind, use in (await wire.control("status"))["storage"].items()},
            )
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interval", type=float, default=FAULT_INTERVAL_S, help="seconds between faults")
    parser.add_argument("--answer-tokens", type=int, nargs=2, default=ANSWER_TOKENS, metavar=("LEAST", "MOST"))
    parser.add_argument("--keep", type=Path, metavar="NEW_FOLDER", help="where to leave the brokers' logs and streams")
    parser.add_argument("--no-fencing", action="store_true")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--cluster", action="store_true")
    either.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        if folder := options.keep:
            folder.mkdir(parents=True)
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
        if options.cluster:  # A stage that learned the brokers' own addresses would go around its relays.
            brokers = stack.enter_context(broker_cluster(folder, no_advertise=True))
        else:
            brokers = [stack.enter_context(Broker(Path(folder) / "broker"))]
        model = build_checkpoint(Path(folder) / "model").folder
        try:
            return anyio.run(memory if options.memory else chaos, brokers, model, options)
        except ExceptionGroup as group:  # Python prints only ten levels, and each relay adds one.
            error = group
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None


if __name__ == "__main__":
    sys.exit(main())
