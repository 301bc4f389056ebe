"""The gateway seen from plain HTTP: access control, its other routes, reattaching, and missing stages."""

import json
import re
import signal

import anyio
import httpx2
import openai
import pytest

from support.broker import Broker
from support.cluster import Cluster
from support.http import CHAT, COMPLETIONS, asking, base_url, impatient, official, plain, read_events, texts_of
from support.wire import eventually, wire_to

STORY = asking("Tell.", seed=1, temperature=1, max_tokens=300, ignore_eos=True, stream=True)
SHORT = asking("Hi", max_tokens=2)
PAGE = "https://app.example.com"


@pytest.fixture(scope="module")
def cluster(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model, data_parallel_size=2) as cluster:
        starting = [cluster.launch("admission"), cluster.launch("detokenize")]
        starting += [cluster.launch("decode", data_parallel_rank=1), cluster.launch("gateway", cors_origin=(PAGE,))]
        starting += [cluster.launch("gateway", api_key=("acme:one", "bolt:two:2", "three"))]
        *_, cluster.gateway, cluster.locked = [stage.wait_ready() for stage in starting]
        yield cluster


@pytest.fixture(scope="module")
def stalled(broker_url, tiny_model):
    """Requests are accepted and then wait, as there is no decode stage."""
    with Cluster(broker_url, tiny_model, max_queued=4) as cluster:
        cluster.gateway = cluster.start_all("admission", "gateway")["gateway"]
        yield cluster


@pytest.fixture
async def http(cluster):
    async with plain(cluster.gateway) as http:
        yield http


def error_of(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["param"]


async def endings(wire, count):
    """Starts to listen for results, and gives a function that waits for so many."""
    heard = []

    async def hear(message):
        heard.append(json.loads(message.data)["finish_reason"])

    async def enough():
        return len(heard) >= count and heard

    await wire.client.subscribe(f"{wire.prefix}.results.default.*", cb=hear)
    await wire.client.flush()
    return lambda: eventually(enough, f"{count} results")


async def test_it_listens_on_loopback_and_takes_what_curl_sends(cluster, http):
    assert base_url(cluster.gateway).startswith("http://127.0.0.1:")
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = await http.post(CHAT, content=json.dumps(SHORT), headers=form)
    assert response.json()["usage"]["completion_tokens"] == 2


async def test_only_an_allowed_origin_gets_in(http):
    foreign = {"origin": "https://elsewhere.example", "content-type": "text/plain"}
    response = await http.post(CHAT, content=json.dumps(SHORT), headers=foreign)
    assert error_of(response) == (403, "origin_not_allowed", None)
    assert "access-control-allow-origin" not in response.headers
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,idempotency-key"}
    assert (await http.options(CHAT, headers=foreign | asks)).status_code == 400
    assert (await http.options(CHAT, headers={"origin": PAGE} | asks)).status_code == 200
    for body, status in ((SHORT | {"stream": True}, 200), ({}, 400)):
        response = await http.post(CHAT, json=body, headers={"origin": PAGE})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE)


async def test_every_route_but_health_needs_a_key(cluster):
    async with plain(cluster.locked) as http:
        for path in ("/v1/models", "/v1/models/x", "/metrics", "/get_world_size"):
            assert error_of(await http.get(path)) == (401, "invalid_api_key", None)
        for path in (CHAT, COMPLETIONS):
            assert error_of(await http.post(path, json=SHORT)) == (401, "invalid_api_key", None)
        assert (await http.get("/health")).json()["error"]["message"] == "No compile stage is running."


async def test_a_key_names_the_tenant_and_scopes_idempotency_keys(cluster):
    async with plain(cluster.locked) as http, wire_to(cluster) as wire:
        for count, (tenant, key) in enumerate({"acme": "one", "bolt": "two:2", "default": "three"}.items(), 1):
            headers = {"authorization": f"Bearer {key}", "idempotency-key": "shared"}
            reply = (await http.post(CHAT, json=SHORT | {"max_tokens": count}, headers=headers)).json()
            assert (await wire.answer(reply["id"], tenant)).result["usage"]["completion_tokens"] == count


async def test_world_size_and_the_rank_header(cluster, http):
    for query, size in (("", 2), ("?include_dp=true", 2), ("?include_dp=False", 1)):
        assert (await http.get(f"/get_world_size{query}")).json() == {"world_size": size}
    assert error_of(await http.get("/get_world_size?include_dp=maybe")) == (400, "invalid_request", "include_dp")

    async def pinned(rank, **fields):
        return await http.post(CHAT, json=SHORT | fields, headers={"X-data-parallel-rank": rank})

    assert (await pinned("1")).status_code == 200
    assert error_of(await pinned("0", timeout_s=0.3)) == (504, "timeout", "timeout_s")  # Rank 0 has no worker.
    assert error_of(await pinned("2")) == (400, "invalid_request", "data_parallel_rank")
    assert error_of(await pinned("one")) == (400, "invalid_request", "X-data-parallel-rank")


async def test_bad_routes_and_bodies_get_errors_of_the_same_shape(http):
    async def in_pieces():
        for _ in range(17):
            yield b" " * 65536

    assert error_of(await http.post("/chat/completions", json=SHORT)) == (404, "unknown_route", None)
    assert error_of(await http.get(CHAT)) == (405, "unknown_route", None)
    assert error_of(await http.post(CHAT, content=b"{")) == (400, "invalid_request", None)
    assert error_of(await http.post(CHAT, json=asking("x" * 2**20))) == (413, "too_large", None)
    assert error_of(await http.post(CHAT, content=in_pieces())) == (413, "too_large", None)
    assert error_of(await http.post(CHAT, json=asking("x" * (2**20 - 60)))) == (413, "too_large", None)


@pytest.mark.parametrize("n", [1, 2])
async def test_a_stream_resumes_after_any_event_on_any_gateway(cluster, http, n):
    body, key = STORY | {"n": n, "stream_options": {"include_usage": True}}, {"idempotency-key": f"resume {n}"}
    events = read_events((await http.post(CHAT, json=body, headers=key)).text)
    marked = [at for at, event in enumerate(events) if event.id]
    assert len(marked) == len(events) - 2 >= 3 * n
    async with plain(cluster.locked, headers={"authorization": "Bearer three"}) as other:
        for at in {*marked[:4], *marked[-3:]}:
            response = await other.post(CHAT, json=body, headers=key | {"last-event-id": events[at].id})
            rest = read_events(response.text)
            assert texts_of(events[: at + 1] + rest) == texts_of(events)
            assert (len(rest), rest[-2].data["usage"]) == (len(events) - at - 1, events[-2].data["usage"])


async def test_a_key_runs_once_and_is_for_one_body(cluster, http):
    body, key = asking("Hi", temperature=5, max_tokens=20), {"idempotency-key": "once"}
    first = (await http.post(CHAT, json=body, headers=key)).json()
    again = (await http.post(CHAT, json=dict(reversed(body.items())), headers=key)).json()
    assert (again["id"], again["choices"]) == (first["id"], first["choices"])
    for change in ({"max_tokens": 21}, {"n": 2}, {"stream": True}):
        response = await http.post(CHAT, json=body | change, headers=key)
        assert error_of(response) == (422, "idempotency_key_reused", "Idempotency-Key")
    async with wire_to(cluster) as wire:
        await wire.answer(first["id"])
        assert await wire.stored("out", f"{first['id']}-1") == []


async def test_resuming_what_is_not_stored_starts_nothing(http):
    for _ in range(2):
        response = await http.post(CHAT, json=STORY, headers={"idempotency-key": "unknown", "last-event-id": "3"})
        assert error_of(response) == (410, "events_expired", None)


async def test_a_stored_failure_tells_the_client_not_to_retry_under_its_key(http):
    body = SHORT | {"data_parallel_rank": 0, "timeout_s": 0.1}
    assert (await http.post(CHAT, json=body)).headers["x-should-retry"] == "true"
    response = await http.post(CHAT, json=body, headers={"idempotency-key": "late"})
    assert (response.status_code, response.headers["x-should-retry"]) == (504, "false")
    assert "new `Idempotency-Key`" in response.json()["error"]["message"]


async def test_a_disconnect_cancels_every_choice_of_a_stream(stalled):
    async with plain(stalled.gateway) as http, wire_to(stalled) as wire:
        async with http.stream("POST", CHAT, json=STORY | {"n": 2}) as response:
            id = response.headers["x-request-id"]
        for each in (id, f"{id}-1"):
            assert (await wire.answer(each)).ending["finish_reason"] == "cancelled"


async def test_a_disconnect_cancels_a_call_that_is_not_streamed(stalled):
    async with plain(stalled.gateway) as http, wire_to(stalled) as wire:
        events = await wire.client.subscribe(f"{wire.prefix}.out.default.*")
        await wire.client.flush()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: http.post(CHAT, json=SHORT))
            accepted = json.loads((await events.next_msg(60)).data)
            tasks.cancel_scope.cancel()
        assert (await wire.answer(accepted["id"])).ending["finish_reason"] == "cancelled"


async def test_a_full_queue_is_a_rate_limit_and_the_accepted_choices_are_cancelled(stalled):
    async with official(stalled.gateway) as client, wire_to(stalled) as wire:
        heard = await endings(wire, 5)
        with pytest.raises(openai.RateLimitError):
            await client.chat.completions.create(model=None, n=5, stream=True, **SHORT)
        assert set(await heard()) == {"cancelled", "error"}


async def test_a_keyed_call_outlives_its_connection_and_its_gateway(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model) as cluster:
        starting = [cluster.launch("admission"), *(cluster.launch("gateway", prepare=impatient) for _ in range(2))]
        _, first, second = [stage.wait_ready() for stage in starting]
        key = {"idempotency-key": "durable"}
        async with plain(first) as http, official(first) as client, wire_to(cluster) as wire:
            async with http.stream("POST", CHAT, json=STORY, headers=key) as response:
                async for line in response.aiter_lines():
                    if line == ": No decode stage is running.":
                        break
            unkeyed = await client.chat.completions.create(model=None, stream=True, **SHORT)
            async with http.stream("POST", CHAT, json=STORY, headers=key) as response:
                first.send(signal.SIGTERM)
                role, error, end = read_events((await response.aread()).decode())
            assert (error.data["error"]["code"], end.data) == ("unavailable", "[DONE]")
            with pytest.raises(openai.APIError, match="shutting down"):
                [chunk async for chunk in unkeyed]
            assert first.wait() == 0
            assert (await wire.answer(unkeyed.response.headers["x-request-id"])).ending["finish_reason"] == "cancelled"
            with pytest.raises(httpx2.ConnectError):
                await http.get("/health")

            cluster.start_all("decode", "detokenize")
            async with plain(second) as http:
                rest = await http.post(CHAT, json=STORY, headers=key | {"last-event-id": role.id})
            answer = await wire.answer(role.data["id"])
            assert (answer.ending["finish_reason"], texts_of(read_events(rest.text))) == ("length", {0: answer.text()})


async def test_a_call_fails_clearly_with_no_admission_no_compile_or_no_broker(tmp_path, tiny_model):
    async def why_not(**fields):
        response = await http.post(CHAT, json=STORY | fields)
        assert error_of(response) == (503, "unavailable", None)
        return response.json()["error"]["message"]

    with Broker(tmp_path) as broker, Cluster(broker.url, tiny_model) as cluster:
        async with plain(cluster.start("gateway", prepare=impatient)) as http:
            assert await why_not() == "No admission stage is running."
            cluster.start("admission")
            assert await why_not(regex="a") == "No compile stage is running."
            broker.kill()
            assert await why_not() == "The gateway cannot reach the broker."
            assert error_of(await http.get("/health")) == (503, "unavailable", None)
            assert (await http.get("/live")).json() == {"status": "ok"}
            page = (await http.get("/metrics")).text
            assert 'stage="gateway",status="503"' in page
            assert re.findall(r'headrace_alarm{.*name="(\w+)".* 1.0', page) == ["broker_unreachable"]
