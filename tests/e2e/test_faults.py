"""Stages and brokers die, freeze and are cut off, and every request ends once with the text of an unbroken run."""

import json
import signal

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.broker.partitions import StagePartitions
from headrace.pipeline.broker.work_queue import WorkQueue
from headrace.schemas.subjects import Subjects
from support import faults
from support.broker import Broker, broker_cluster, wait_until
from support.cluster import Cluster
from support.http import COMPLETIONS, plain, read_events, texts_of
from support.proxy import relay_to
from support.wire import eventually, wire_to

LEASE_S = 0.3
# Where two workers live at once, a busy machine must not make one look dead.
RIVALS_LEASE_S = 1
LENGTH = 400
# Long enough to be running whenever the fault comes: a test that needs its end cancels it.
ENDLESS = {"prompt": "on and on", "max_tokens": 2000, "temperature": 0}


def story(number=0, **fields):
    return {"prompt": f"story {number}", "max_tokens": LENGTH, "temperature": 0, **fields}


@pytest.fixture
def deploy(tiny_model, tmp_path):
    usual = {"load_model": faults.dawdling_model, "data_dir": tmp_path, "lease": LEASE_S, "drafts": False}
    return lambda url, **settings: Cluster(url, tiny_model, keep_logs=True, **usual | settings)


@pytest.fixture
def finish(tmp_path):
    """Lets the model run at full speed, and gives the texts of some stories."""

    async def stories(wire, ids):
        (tmp_path / "hurry").touch()
        answers = [await wire.answer(id) for id in ids]
        assert {answer.ending.get("usage", {}).get("completion_tokens") for answer in answers} == {LENGTH}
        return [answer.text() for answer in answers]

    return stories


@pytest.fixture(scope="module")
async def unbroken(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model, load_model=faults.instant_model, drafts=False) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            texts = [(await wire.ask(story(number))).text() for number in range(4)]
    assert [len(text) for text in texts] == [LENGTH] * 4
    return texts


@pytest.fixture
def cluster(broker_url, deploy):
    with deploy(broker_url) as cluster:
        yield cluster


@pytest.fixture
async def wire(cluster):
    async with wire_to(cluster) as wire:
        yield wire


async def stories_under_way(wire):
    ids = [await wire.submit(story(number)) for number in range(4)]
    for id in ids:
        await wire.seen(id, "content")
    return ids


async def records(wire, id, kind):
    return [record for record in await wire.stored("tokens", id) if record["type"] == kind]


async def drained(wire):
    async def probe():
        status = await wire.control("status")
        pages = sum(worker.get("load", {}).get("kv_pages_used", 0) for worker in status["workers"])
        return not any(status["queues"].values()) and not pages

    await eventually(probe, "empty queues and free pages")


@pytest.mark.parametrize("victim", ["decode", "detokenize"])
async def test_a_killed_stage_is_taken_over(cluster, wire, finish, unbroken, victim):
    stages = cluster.start_all("admission", "decode", "detokenize")
    ids = await stories_under_way(wire)
    stages[victim].kill()
    assert not await wire.stored("results", ids[0])
    cluster.start(victim)
    assert await finish(wire, ids) == unbroken
    await drained(wire)


async def test_both_choices_of_a_streamed_completion_outlive_their_worker(cluster, wire, tmp_path):
    stages = cluster.start_all("admission", "decode", "detokenize", "gateway")
    body = story(n=2, temperature=100, seed=5, ignore_eos=True, stream=True, stream_options={"include_usage": True})
    heard, begun = "", set()
    async with plain(stages["gateway"]) as http:
        async with http.stream("POST", COMPLETIONS, json=body) as response:
            async for line in response.aiter_lines():
                heard += f"{line}\n"
                if line.startswith("data: {") and len(begun) < 2:
                    begun |= {choice["index"] for choice in json.loads(line[6:])["choices"] if choice["text"]}
                if len(begun) == 2 and stages["decode"].alive:
                    stages["decode"].kill()
                    (tmp_path / "hurry").touch()
                    cluster.start("decode")
        broken, whole = read_events(heard), read_events((await http.post(COMPLETIONS, json=body)).text)
    assert texts_of(broken) == texts_of(whole)
    assert broken[-2].data["usage"]["completion_tokens"] == 2 * LENGTH


async def test_a_subscriber_that_reads_nothing_holds_nobody_up(tmp_path, deploy, finish, unbroken):
    # This broker never drops a slow client, so a stage that waited for it would wait for good.
    with Broker(tmp_path, {"write_deadline": "1h"}) as broker, deploy(broker.url) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire, await anyio.connect_tcp("127.0.0.1", broker.port) as stuck:
            await stuck.send(f'CONNECT {{"verbose": false}}\r\nSUB {cluster.prefix}.> 1\r\nPING\r\n'.encode())
            unread = BufferedByteReceiveStream(stuck)
            await unread.receive_until(b"PONG", 2**16)
            for _ in range(32):  # More than the sockets between them hold.
                await wire.client.publish(f"{cluster.prefix}.filler", bytes(2**19))
            ids = await stories_under_way(wire)
            assert await finish(wire, ids) == unbroken
            await unread.receive_until(f"{cluster.prefix}.results.default.{ids[0]}".encode(), 2**25)


@pytest.mark.parametrize("victim", ["decode", "detokenize"])
async def test_a_frozen_stage_that_thaws_adds_nothing(cluster, wire, finish, unbroken, victim):
    cluster.settings["lease"] = RIVALS_LEASE_S
    stages = cluster.start_all("admission", "decode", "detokenize")
    ids = await stories_under_way(wire)
    stages[victim].send(signal.SIGSTOP)
    cluster.start(victim)

    async def taken_over():
        workers = (await wire.control("status"))["workers"]
        return any(worker["stage"] == victim and worker["requests"] == len(ids) for worker in workers)

    async def both_answer():
        return sum(worker["stage"] == victim for worker in (await wire.control("status"))["workers"]) == 2

    await eventually(taken_over, "a takeover")
    stages[victim].send(signal.SIGCONT)
    await eventually(both_answer, "the thaw")
    assert await finish(wire, ids) == unbroken
    await drained(wire)
    assert await finish(wire, ids) == unbroken
    assert stages[victim].alive


async def test_a_stage_that_is_cut_off_loses_its_requests_and_serves_again(cluster, wire, finish, unbroken):
    cluster.start_all("admission", "detokenize")
    async with relay_to(cluster.url) as relay:
        await anyio.to_thread.run_sync(cluster.launch("decode", nats_url=relay.url).wait_ready)
        ids = await stories_under_way(wire)
        relay.cut()
        other = await anyio.to_thread.run_sync(cluster.start, "decode")
        assert await finish(wire, ids) == unbroken
        relay.mend()
        other.kill()
        assert await finish(wire, [*ids, await wire.submit(story(0))]) == [*unbroken, unbroken[0]]


async def test_admission_and_compile_killed_with_work_in_hand(cluster, wire, tmp_path):
    (tmp_path / "hurry").touch()
    stages = cluster.start_all()
    bodies = [{"prompt": "pick", "structured_outputs": {"choice": [f"only {number}"]}} for number in range(60)]
    for victim in ("admission", "compile"):
        stages[victim].send(signal.SIGSTOP)
    ids = [await wire.submit(body) for body in bodies]
    for victim, kind in (("admission", "open"), ("compile", "claim")):
        stages[victim].send(signal.SIGCONT)
        await eventually(lambda kind=kind: records(wire, ids[0], kind), f"{victim} to get going")
        stages[victim].kill()
        cluster.start(victim)
    assert [(await wire.answer(id)).text() for id in ids] == [f"only {number}" for number in range(60)]
    await drained(wire)


async def test_the_broker_killed_and_restarted(tmp_path, deploy, finish, unbroken):
    with Broker(tmp_path) as broker, deploy(broker.url) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            ids = await stories_under_way(wire)
            broker.kill()
            await anyio.sleep(3 * LEASE_S)
            broker.start()
            assert await finish(wire, [*ids, await wire.submit(story(0))]) == [*unbroken, unbroken[0]]


async def test_one_broker_node_of_three_lost(tmp_path, deploy, finish, unbroken):
    with (
        broker_cluster(tmp_path) as nodes,
        deploy(",".join(node.url for node in nodes), replicas=3, lease=RIVALS_LEASE_S) as cluster,
    ):
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            ids = await stories_under_way(wire)
            info = json.loads(
                (await wire.client.request(f"$JS.API.STREAM.INFO.{cluster.prefix.upper()}_TOKENS", timeout=30)).data
            )
            assert len(info["cluster"]["replicas"]) == 2
            nodes[int(info["cluster"]["leader"].removeprefix("node"))].kill()
            assert await finish(wire, [*ids, await wire.submit(story(0))]) == [*unbroken, unbroken[0]]


@pytest.mark.parametrize("leaver", ["decode", "detokenize"])
async def test_sigterm_hands_over_without_waiting_for_the_lease(broker_url, deploy, finish, unbroken, leaver):
    with deploy(broker_url, lease=3600) as cluster:
        stages = cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            ids = await stories_under_way(wire)
            stages[leaver].send(signal.SIGTERM)
            assert stages[leaver].wait() == 0
            cluster.start(leaver)
            assert await finish(wire, ids) == unbroken


async def test_a_step_longer_than_the_lease_is_no_death(cluster, wire):
    cluster.settings["lease"] = RIVALS_LEASE_S
    cluster.start_all("admission", "detokenize")
    for stage in [cluster.launch("decode", load_model=faults.slow_step_model) for _ in range(2)]:
        stage.wait_ready()
    id = await wire.submit(story(max_tokens=1))
    assert (await wire.answer(id)).ending["finish_reason"] == "length"
    assert len(await records(wire, id, "claim")) == 1


async def test_a_worker_whose_engine_hangs_gives_up_its_requests_and_exits(cluster, wire, finish, unbroken, tmp_path):
    cluster.settings["lease"] = 3600
    cluster.start_all("admission", "detokenize")
    hanging = cluster.start("decode", load_model=faults.hanging_model, step_timeout=1.5)
    ids = await stories_under_way(wire)
    (tmp_path / "hang").touch()
    assert hanging.wait() == 1
    assert not await records(wire, ids[0], "release")  # It counts as a crash, so a request that causes it is found.
    successor = cluster.start("decode", load_model=faults.deep_model, step_timeout=1.5)
    assert await finish(wire, ids) == unbroken
    assert successor.alive


async def ending_despite_deaths(cluster, wire, id, victim, **options):
    """Start the stage again whenever it dies, as a supervisor would, until the request has ended."""

    async def probe():
        if not any(stage.alive for stage in cluster.stages if stage.name == victim):
            cluster.launch(victim, **options)
        return await wire.stored("results", id)

    await eventually(probe, "the request to be ended")
    return (await wire.answer(id)).ending


async def test_a_request_that_kills_decode_is_ended_and_its_batch_mates_finish(cluster, wire, finish, unbroken):
    cluster.start_all("admission", "detokenize")
    cluster.start("decode", load_model=faults.poisonable_model)
    ids = await stories_under_way(wire)
    poison = await wire.submit({"prompt": [faults.POISON]})
    ending = await ending_despite_deaths(cluster, wire, poison, "decode", load_model=faults.poisonable_model)
    assert (ending["code"], ending["stage"]) == ("internal", "decode")
    assert [claim["alone"] for claim in await records(wire, poison, "claim")] == [False, False, True, True]
    assert await finish(wire, ids) == unbroken


@pytest.mark.parametrize(
    ("victim", "poison"),
    [
        ("admission", faults.poison_parsing),
        ("admission", faults.poison_admission),
        ("detokenize", faults.poison_detokenizer),
    ],
)
async def test_a_request_that_kills_a_stage_is_ended_and_its_neighbours_finish(
    cluster, wire, finish, unbroken, victim, poison
):
    cluster.start_all(*{"admission", "decode", "detokenize"} - {victim})
    ids = [await wire.submit(body) for body in (story(0), story(prompt=[faults.POISON]), story(1))]
    killer = ids.pop(1)
    ending = await ending_despite_deaths(cluster, wire, killer, victim, prepare=poison)
    assert (ending["code"], ending["stage"]) == ("internal", victim)
    assert await finish(wire, ids) == unbroken[:2]
    await drained(wire)


async def test_of_two_items_for_one_request_detokenize_never_drops_the_first(cluster, wire):
    """Or two workers, each handed the other's item, would leave none for a successor."""
    cluster.settings["lease"] = RIVALS_LEASE_S
    cluster.start("admission")
    decode = cluster.start("decode")
    id = await wire.submit(ENDLESS)
    await eventually(lambda: records(wire, id, "claim"), "the claim")
    decode.send(signal.SIGSTOP)

    async def holds(count):
        workers = (await wire.control("status"))["workers"]
        return any(worker["stage"] == "detokenize" and worker["requests"] == count for worker in workers)

    async with connect(Auth(cluster.url), Subjects(cluster.prefix), name="rival") as connection:
        partitions = StagePartitions(Streams(connection).work, "detokenize")
        first = await partitions.stream.next(partitions.subjects)
        rival = WorkQueue(partitions, lambda _: anyio.sleep_forever(), capacity=1, lease_s=RIVALS_LEASE_S)
        async with anyio.create_task_group() as tasks:
            await tasks.start(rival.serve)
            await anyio.to_thread.run_sync(wait_until, lambda: rival.held, "the rival to hold the first item")
            await partitions.stream.add(first.subject, first.data)
            await anyio.to_thread.run_sync(cluster.start, "detokenize")
            await eventually(lambda: holds(1), "the copy to be taken")
            tasks.cancel_scope.cancel()
        await eventually(lambda: holds(2), "the first item to be kept")
    decode.send(signal.SIGCONT)
    await wire.cancel(id)
    assert (await wire.answer(id)).ending["finish_reason"] == "cancelled"
    await drained(wire)


@pytest.mark.parametrize("fault", [faults.break_detokenizer, faults.hang_detokenizer])
async def test_a_fault_in_detokenize_ends_that_request_alone(cluster, wire, finish, unbroken, fault):
    cluster.start_all("admission", "decode")
    cluster.start("detokenize", prepare=fault)
    healthy, broken = await wire.submit(story(0)), await wire.submit(ENDLESS | {"prompt": [faults.POISON]})
    ending = (await wire.answer(broken)).ending
    assert (ending["code"], ending["stage"]) == ("internal", "detokenize")
    assert "secret" not in ending["message"]
    assert await finish(wire, [healthy]) == unbroken[:1]
    await drained(wire)


async def test_cancel_and_timeout_in_every_queue_and_while_running(cluster, wire):
    constrained = {"prompt": "pick", "structured_outputs": {"choice": ["a"]}}
    cluster.start("detokenize")
    await wire.cancel("early")
    await wire.submit(ENDLESS, "early")
    await wire.submit(ENDLESS, "unadmitted")
    await wire.cancel("unadmitted")
    await wire.submit(ENDLESS | {"timeout_s": 0.01}, "stale")
    cluster.start("admission")

    # Neither compile nor decode has a worker.
    for name, body in (("compile", constrained), ("decode", ENDLESS)):
        await wire.submit(body | {"timeout_s": 1}, f"late-{name}")
        await wire.submit(body, f"queued-{name}")
    await wire.seen("queued-decode", "accepted")
    for name in ("compile", "decode"):
        await wire.cancel(f"queued-{name}")
    for id in ("early", "unadmitted", "queued-compile", "queued-decode"):
        answer = await wire.answer(id)
        assert (answer.ending["finish_reason"], answer.text()) == ("cancelled", ""), id
    for id in ("stale", "late-compile", "late-decode"):
        ending = (await wire.answer(id)).ending
        assert (ending["code"], ending["retryable"]) == ("timeout", True), id

    cluster.start_all("compile", "decode")
    running, late = await wire.submit(ENDLESS), await wire.submit(ENDLESS | {"timeout_s": 1})
    await wire.seen(running, "content")
    await wire.cancel(running)
    answer = await wire.answer(running)
    assert answer.ending["finish_reason"] == "cancelled"
    assert 0 < len(answer.text()) == answer.ending["usage"]["completion_tokens"] < ENDLESS["max_tokens"]
    assert (await wire.answer(late)).ending["code"] == "timeout"
    await drained(wire)


async def test_a_cancel_ends_a_request_whose_worker_is_dead(cluster, wire):
    stages = cluster.start_all("admission", "decode", "detokenize")
    id = await wire.submit(ENDLESS)
    await wire.seen(id, "content")
    stages["decode"].kill()
    await wire.cancel(id)
    assert (await wire.answer(id)).ending["finish_reason"] == "cancelled"
