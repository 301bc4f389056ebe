"""Several decode workers, or none."""

import re
import signal

import anyio
import pytest

from headrace.schemas.status import WorkerStatus
from support.cluster import Cluster
from support.faults import delete_logs_at_once, instant_model, patient_routing
from support.http import COMPLETIONS, plain
from support.wire import eventually, wire_to


def opening(number):
    return f"Story {number}. " + "words " * 30


async def turn(wire, prompt, tenant="default"):
    """The next turn's prompt, and this one's usage."""
    answer = await wire.ask({"prompt": prompt, "max_tokens": 20, "temperature": 0}, tenant=tenant)
    assert answer.ending["finish_reason"] == "length"
    return f"{prompt}{answer.text()} And then?", answer.result["usage"]


@pytest.fixture
def fleet(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model, load_model=instant_model) as cluster:
        yield cluster


async def test_later_turns_find_their_prefix_and_another_tenant_does_not(fleet):
    async def converse(number):
        prompt, usage = await turn(wire, opening(number))
        for _ in range(3):
            known = usage["prompt_tokens"]
            prompt, usage = await turn(wire, prompt)
            assert usage["cached_tokens"] >= known
        assert (await turn(wire, prompt, "other"))[1]["cached_tokens"] == 0

    names = ("admission", "detokenize", "decode", "decode", "decode")
    for stage in [fleet.launch(name, prepare=patient_routing) for name in names]:
        stage.wait_ready()
    async with wire_to(fleet) as wire:

        async def all_are_known():
            return len((await wire.control("status"))["workers"]) == len(names)

        await eventually(all_are_known, "the heartbeats")
        for number in range(4):
            await converse(number)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
async def test_another_worker_takes_a_request_whose_preferred_worker_is_frozen_or_dead(fleet, fault):
    fleet.start("admission", prepare=patient_routing)
    preferred = fleet.start_all("detokenize", "decode")["decode"]
    async with wire_to(fleet) as wire:
        prompt, _ = await turn(wire, opening(0))
        fleet.start("decode")
        routed = await wire.client.subscribe(f"{wire.prefix}.work.decode.>")
        preferred.send(fault)
        assert (await turn(wire, prompt))[1]["cached_tokens"] == 0
        assert ".to-decode-" in (await routed.next_msg(60)).subject


async def test_a_call_waits_for_a_decode_worker_and_the_gateway_counts_it_meanwhile(fleet):
    async def gauges():
        found = re.findall(
            r'^headrace_(\w+)\{stage="decode",worker="gateway.*\} (.+)$', (await http.get("/metrics")).text, re.M
        )
        return sorted((name, float(value)) for name, value in found)

    async def gauges_become(requests, workers):
        async def match():
            return await gauges() == [("stage_requests", requests), ("workers", workers)]

        await eventually(match, f"{requests} requests on {workers} workers")

    async def call():
        answers.append(await http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 3}))

    answers = []
    gateway = fleet.start_all("admission", "detokenize", "gateway")["gateway"]
    async with plain(gateway) as http, plain(fleet.start("gateway")) as other:
        await gauges_become(0, 0)
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(call)
            await gauges_become(2, 0)
            await other.get("/metrics")  # What it finds now must not show in the first gateway's later pages.
            assert (await http.get("/live")).status_code == 200
            fleet.launch("decode")
        await gauges_become(0, 1)
    assert [each.json()["usage"]["completion_tokens"] for each in answers] == [3, 3]


async def test_a_cached_prompt_is_counted_when_the_grammar_forces_the_answers_opening(fleet):
    body = {"prompt": opening(0), "structured_outputs": {"regex": "The answer is [a-z]{5}"}}
    fleet.start_all()
    async with wire_to(fleet) as wire:
        first, second = [(await wire.ask(body)).result["usage"] for _ in range(2)]
    assert first["cached_tokens"] == 0
    assert second["prompt_tokens"] - 16 <= second["cached_tokens"] <= second["prompt_tokens"]


async def test_no_log_is_deleted_while_release_1s_admission_runs(fleet):
    async def answer_as_release_1(_):
        calls.append(None)
        await wire.client.publish(
            f"{wire.prefix}.roll.here", WorkerStatus(worker="old", stage="admission", pid=1, host="h").encode()
        )

    async def was_asked_again():
        return len(calls) >= 5  # That outlasts a cleaner's start.

    async def is_deleted():
        return not await wire.stored("tokens", id)

    calls = []
    fleet.start_all("decode")
    async with wire_to(fleet) as wire:
        old = await wire.client.subscribe(f"{wire.prefix}.roll.call", cb=answer_as_release_1)
        await wire.client.flush()
        for stage in [fleet.launch(name, prepare=delete_logs_at_once) for name in ("admission", "detokenize")]:
            await anyio.to_thread.run_sync(stage.wait_ready)
        await wire.answer(id := await wire.submit({"prompt": "a", "max_tokens": 3}))
        calls.clear()
        await eventually(was_asked_again, "the cleaners to ask again")
        assert not await is_deleted()
        await old.unsubscribe()
        await eventually(is_deleted, "the log to be deleted")
