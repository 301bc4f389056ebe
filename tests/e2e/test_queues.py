"""Fair turns, limits on depth and storage, repeated ids, and messages larger than the broker's."""

import json

import anyio
import nats.js.errors
import pytest

from support import faults
from support.cluster import Cluster
from support.tiny import build_checkpoint
from support.wire import eventually, wire_to

SHORT = {"prompt": "hi", "max_tokens": 2, "temperature": 0}


@pytest.fixture
def deploy(broker_url, tiny_model):
    usual = {"load_model": faults.instant_model, "keep_logs": True}
    return lambda model=tiny_model, **settings: Cluster(broker_url, model, **usual | settings)


async def submit_many(wire, count, body, tenant):
    for start in range(0, count, 100):
        async with anyio.create_task_group() as tasks:
            for number in range(start, min(start + 100, count)):
                tasks.start_soon(wire.submit, body, f"n{number}", tenant)


async def order_of(wire, kind, count):
    """The (tenant, id) of the first `count` messages in the results stream, or of claims in the tokens stream."""
    log = "results" if kind == "results" else "tokens"
    replay = await wire.client.jetstream().subscribe(f"{wire.prefix}.log.{log}.>", ordered_consumer=True)
    order = []
    while len(order) < count:
        message = await replay.next_msg(60)
        if kind == "results" or json.loads(message.data)["type"] == kind:
            order.append(tuple(message.subject.split(".")[-2:]))
    await replay.unsubscribe()
    return order


async def test_another_tenant_does_not_wait_behind_five_thousand_requests(deploy):
    with deploy(max_num_seqs=4) as cluster:
        cluster.start_all("decode", "detokenize")
        async with wire_to(cluster) as wire:
            await submit_many(wire, 5000, SHORT, "bulk")
            await wire.submit(SHORT, "chat", "person")
            cluster.start("admission")
            assert ("person", "chat") in await order_of(wire, "claim", 40)


async def test_another_tenant_is_served_while_admission_is_busy_with_a_backlog_of_requests_and_checks(deploy):
    slow = {"prompt": [faults.POISON]}
    with deploy(step_timeout=3600) as cluster:
        admission = cluster.launch("admission", prepare=faults.hold_up_admission)
        cluster.start_all("decode", "detokenize")
        admission.wait_ready()
        async with wire_to(cluster) as wire:
            await submit_many(wire, 100, slow, "bulk")
            for _ in range(64):
                await wire.client.publish(f"{wire.prefix}.control.check.bulk", json.dumps(slow).encode(), "_INBOX.x")
            assert (await wire.control("check.bulk", slow))["error"]["code"] == "overloaded"
            assert (await wire.control("check.person", SHORT))["ok"]
            assert (await wire.ask(SHORT, tenant="person")).ending["finish_reason"] == "length"


async def test_detokenize_takes_a_backlog_a_few_at_a_time_and_follows_any_number_that_run(deploy, tmp_path):
    with deploy(load_model=faults.paced_model) as cluster:
        cluster.start_all("admission", "decode")
        async with wire_to(cluster) as wire:
            await submit_many(wire, 40, SHORT, "bulk")
            await order_of(wire, "end", 40)
            cluster.start("detokenize", prepare=faults.start_four_at_a_time)
            endings = [(await wire.answer(f"n{number}", "bulk")).ending["finish_reason"] for number in range(40)]
            assert endings == ["length"] * 40

    with deploy(load_model=faults.dawdling_model, data_dir=tmp_path) as cluster:
        cluster.start_all("admission", "decode")
        cluster.start("detokenize", prepare=faults.start_four_at_a_time)
        async with wire_to(cluster) as wire:
            await submit_many(wire, 12, SHORT | {"max_tokens": 400}, "chat")
            for number in range(12):
                await wire.seen(f"n{number}", "content", "chat")
            assert not any([await wire.stored("results", f"n{number}", "chat") for number in range(12)])


async def test_priority_classes_come_first_and_tenants_take_turns_within_one(deploy):
    with deploy(max_num_seqs=1) as cluster:
        cluster.start_all("admission", "detokenize")
        async with wire_to(cluster) as wire:
            plan = [("a", 5), ("a", 0), ("a", 0), ("a", 0), ("b", 0), ("b", 0), ("b", 0), ("b", -1)]
            for number, (tenant, priority) in enumerate(plan):
                await wire.seen(
                    await wire.submit(SHORT | {"priority": priority}, str(number), tenant), "accepted", tenant
                )

            async def all_queued():
                return (await wire.control("status"))["queues"]["decode"] == len(plan)

            await eventually(all_queued, "the queue to fill")
            cluster.start("decode")
            first, *middle, last = await order_of(wire, "claim", len(plan))
    assert (first, last) == (("b", "7"), ("a", "0"))
    assert "".join(tenant for tenant, _ in middle) in ("ababab", "bababa")
    assert [id for tenant, id in middle if tenant == "a"] == ["1", "2", "3"]


async def test_the_depth_limit_is_per_tenant(deploy):
    with deploy(max_queued=3) as cluster:
        cluster.start("admission")
        async with wire_to(cluster) as wire:
            for _ in range(3):
                await wire.seen(await wire.submit(SHORT, tenant="full"), "accepted", "full")
            ending = (await wire.ask(SHORT, tenant="full")).ending
            assert (ending["code"], ending["retryable"]) == ("overloaded", True)
            await wire.seen(await wire.submit(SHORT, tenant="other"), "accepted", "other")


async def test_a_request_that_ends_in_a_queue_gives_up_its_place_though_nobody_serves_that_queue(deploy):
    constrained = SHORT | {"structured_outputs": {"choice": ["a"]}}
    with deploy(max_queued=3) as cluster:
        cluster.start("admission")
        async with wire_to(cluster) as wire:

            async def queued(count):
                queues = (await wire.control("status"))["queues"]
                return (queues["admission"], queues["compile"] + queues["decode"]) == (0, count)

            async def keeps_nothing():
                storage = (await wire.control("status"))["storage"]
                return not any(storage[kind]["bytes"] for kind in ("work", "jobs", "timers"))

            async def is_accepted():
                id = await wire.submit(SHORT)
                return (await eventually(lambda: wire.stored("out", id), "an event"))[0]["type"] == "accepted"

            free, held = await wire.submit(SHORT), await wire.submit(constrained)
            await eventually(lambda: queued(2), "the queues to fill")
            late = await wire.submit(SHORT | {"timeout_s": 1})
            for id in (free, held):
                await wire.cancel(id)
            answers = [await wire.answer(id) for id in (free, held, late)]
            await eventually(keeps_nothing, "the items, jobs and timers to go")
            await eventually(is_accepted, "room for another")
    assert [answer.ending.get("code", "cancelled") for answer in answers] == ["cancelled", "cancelled", "timeout"]
    assert answers[0].ending["usage"]["prompt_tokens"] == answers[0].events[0]["prompt_tokens"] > 0


async def test_full_storage_refuses_new_work_and_loses_none(deploy):
    bulky = SHORT | {"prompt": "words " * 300}
    with deploy(storage_size="1MiB") as cluster:
        cluster.start("detokenize")
        async with wire_to(cluster) as wire:
            stored = []

            async def fill_the_requests_stream():
                for _ in range(1000):
                    stored.append(await wire.submit(bulky))

            with pytest.raises(nats.js.errors.APIError, match="maximum bytes"):
                await fill_the_requests_stream()
            cluster.start("admission")

            async def is_refused():
                id = await wire.submit(bulky)
                stored.append(id)
                return (await eventually(lambda: wire.stored("out", id), "an event"))[0].get("code") == "overloaded"

            async def all_admitted():
                return not (await wire.control("status"))["queues"]["admission"]

            await eventually(all_admitted, "room in the requests stream")
            await eventually(is_refused, "a refusal")
            cluster.start("decode")
            endings = [(await wire.answer(id)).ending for id in stored]
    assert {ending.get("code", "done") for ending in endings} == {"done", "overloaded"}


async def test_an_id_published_again_runs_nothing_until_its_events_have_aged_out(deploy):
    with deploy(events_retention=4) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            first = await wire.ask(SHORT, "same")
            await wire.submit(SHORT | {"max_tokens": 9}, "same")
            await wire.ask(SHORT, "later")
            assert await wire.stored("results", "same") == [first.result]

            async def aged_out():
                return not await wire.stored("out", "same")

            await eventually(aged_out, "the events to age out")
            await wire.submit(SHORT | {"max_tokens": 5}, "same")
            await wire.seen("same", "done")
            old, new = await wire.stored("results", "same")
    assert (old, new["usage"]["completion_tokens"]) == (first.result, 5)
    assert old["result_id"] != new["result_id"]


async def test_illegal_tenants_and_ids_are_dropped(deploy):
    with deploy() as cluster:
        cluster.start_all("decode", "detokenize")
        async with wire_to(cluster) as wire:
            for tenant, id in (("é", "x"), ("*", "x"), ("ok", "a.b"), ("ok", "x" * 129), ("ok", "é")):
                await wire.submit(SHORT, id, tenant)
                await wire.cancel(id, tenant)
            await wire.submit(SHORT, "x", "ok")
            cluster.start("admission")
            assert (await wire.answer("x", "ok")).ending["finish_reason"] == "length"

            async def is_empty():
                return not any((await wire.control("status"))["queues"].values())

            await eventually(is_empty, "the illegal requests to go")
            assert (await wire.client.jetstream().stream_info(f"{cluster.prefix.upper()}_RESULTS")).state.messages == 1


async def test_a_prompt_and_a_result_larger_than_a_broker_message(deploy, tmp_path):
    word = "w" * 200
    model = build_checkpoint(tmp_path, added_tokens=[word], max_position_embeddings=500_000).folder
    with deploy(model) as cluster:
        cluster.start_all("admission", "detokenize")
        cluster.start("decode", load_model=faults.wordy_model)
        async with wire_to(cluster) as wire:
            answer = await wire.ask({"prompt": "z " * 200_000, "max_tokens": 6000, "temperature": 0, "stream": False})
            parts = f"{cluster.prefix.upper()}_PARTS"
            pieces = [
                (await wire.client.jetstream().get_msg(parts, seq)).data for seq in answer.result["message_parts"]
            ]
    assert answer.ending["usage"]["prompt_tokens"] == 400_000
    assert answer.text() == json.loads(b"".join(pieces))["content"] == word * 6000
