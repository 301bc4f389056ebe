"""Whole deployments on storage that a few seconds of traffic fill."""

import json

import anyio
import pytest

from headrace import Client, EventsExpired, UnknownRequest
from support import faults
from support.client_commands import HEADRACE, environment_for
from support.cluster import STAGES, Cluster
from support.http import COMPLETIONS, plain
from support.wire import eventually, wire_to

SMALL = {"load_model": faults.instant_model, "storage_size": "4MiB", "drafts": False}
SHORT = {"prompt": "first", "max_tokens": 20}
# Logprobs make a request's log and events large, and leave its result small.
BULKY = {"prompt": "go", "max_tokens": 100, "logprobs": True, "top_logprobs": 10}


@pytest.fixture(scope="module")
async def used(broker_url, tiny_model):
    """A deployment that has written its events stream several times over, since its first two requests."""
    with Cluster(broker_url, tiny_model, **SMALL) as cluster:
        cluster.gateway = cluster.start_all(*STAGES, "gateway")["gateway"]
        async with Client(cluster.url, prefix=cluster.prefix) as client, plain(cluster.gateway) as http:
            cluster.first = await client.ask(SHORT, id="first")
            cluster.keyed = (await http.post(COMPLETIONS, json=SHORT, headers={"idempotency-key": "k"})).json()
            written, limit, cluster.endings = 0, (await client.status()).storage["out"].max_bytes, []
            while written < 2 * limit:
                events = [event async for event in (await client.submit(BULKY)).events()]
                written += sum(len(event.encode()) for event in events)
                cluster.endings.append(events[-1].finish_reason)
                assert events[-1].type == "done", events[-1]
        yield cluster


async def test_steady_traffic_is_served_with_no_result_lost(used):
    async with wire_to(used) as wire, plain(used.gateway) as http:
        assert (await http.get("/health")).status_code == 200
        results = await wire.client.jetstream().stream_info(f"{used.prefix.upper()}_RESULTS")
        assert results.state.messages == results.state.last_seq == len(used.endings) + 2
        assert await wire.stored("out", "first") == await wire.stored("tokens", "first") == []


async def test_a_replay_of_what_is_gone_says_so_and_gives_the_result(used):
    async with Client(used.url, prefix=used.prefix) as client, plain(used.gateway) as http:

        async def read(handle):
            with pytest.raises(EventsExpired, match="its result is still stored") as expired:
                await anext(handle.events())
            assert expired.value.result == used.first

        async def call_again():
            again = await http.post(COMPLETIONS, json=SHORT, headers={"idempotency-key": "k"})
            assert again.json()["choices"] == used.keyed["choices"]

        async def tail():
            shown = await anyio.run_process([*HEADRACE, "tail", "first"], env=environment_for(used))
            assert shown.stdout.decode().strip() == used.first.message.content
            assert b"no longer stored" in shown.stderr

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read, client.attach("first"))
            tasks.start_soon(read, await client.submit(SHORT, id="first"))
            tasks.start_soon(call_again)
            tasks.start_soon(tail)


async def test_a_reader_of_an_unused_id_is_told_unless_it_asked_to_wait(used):
    async with Client(used.url, prefix=used.prefix) as client:

        async def is_told(read):
            with pytest.raises(UnknownRequest):
                await read()

        async def waits():
            assert (await client.attach("later", wait=True).result(timeout=60)).finish_reason == "length"

        async with anyio.create_task_group() as waiting:
            waiting.start_soon(waits)
            async with anyio.create_task_group() as told:
                told.start_soon(is_told, client.attach("later").result)
                told.start_soon(is_told, lambda: anext(client.attach("later").events()))
            await client.submit(SHORT, id="later")


async def test_with_refuse_a_full_stream_gives_errors_and_fails_health_but_spares_other_tenants(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model, when_full="refuse", **SMALL) as cluster:
        gateway = cluster.start_all(*STAGES, "gateway")["gateway"]
        async with wire_to(cluster) as wire, plain(gateway) as http:
            first = await wire.ask(SHORT, "first")
            limit = (await wire.control("status"))["storage"]["out"]["max_bytes"]
            await wire.client.jetstream().publish(f"{wire.prefix}.log.out.default.filler", bytes(int(0.82 * limit)))

            async def why_unhealthy():
                health = await http.get("/health")
                return health.status_code == 503 and json.dumps(health.json())

            assert "_OUT is nearly full" in await eventually(why_unhealthy, "/health to fail")
            refused = (await wire.ask(SHORT)).ending
            assert (refused["code"], refused["retryable"]) == ("overloaded", True)
            assert (await wire.ask(SHORT, tenant="other")).ending["finish_reason"] == "length"
            assert (await wire.control("status"))["storage"]["out"]["fills_in_s"] == 0
            assert await wire.answer("first") == first
