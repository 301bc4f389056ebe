"""A deployment whose limits on a tenant's memory are so low that every call meets them, and still answers whole."""

import json

import anyio
import pytest

from support import faults
from support.cluster import Cluster
from support.http import CHAT, COMPLETIONS, asking, plain, read_events
from support.wire import eventually, wire_to

LOGPROBS = {"logprobs": True, "top_logprobs": 5}
ENDLESS = {"prompt": "story", "max_tokens": 400, "ignore_eos": True}


@pytest.fixture(scope="module")
def tight(broker_url, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tight")
    with Cluster(broker_url, tiny_model, load_model=faults.dawdling_model, data_dir=folder, drafts=False) as cluster:
        names = ("admission", "decode", "detokenize", "gateway")
        stages = [cluster.launch(name, prepare=faults.with_little_memory) for name in names]
        cluster.gateway, cluster.hurry = [stage.wait_ready() for stage in stages][-1], folder / "hurry"
        yield cluster


@pytest.fixture
async def http(tight):
    tight.hurry.touch()
    async with plain(tight.gateway) as http:
        yield http


async def test_a_job_over_its_tenants_budget_waits_while_urgent_ones_and_other_tenants_run(tight):
    tight.hurry.unlink(missing_ok=True)
    async with wire_to(tight) as wire:
        first = await wire.submit(ENDLESS)
        await wire.seen(first, "content")
        cancelled, waiting = [await wire.submit(ENDLESS | {"max_tokens": 2}) for _ in range(2)]
        await wire.seen(waiting, "accepted")
        for tenant, priority in (("default", -1), ("other", 1)):
            assert (await wire.ask(ENDLESS | {"max_tokens": 2, "priority": priority}, tenant=tenant)).text()
        assert [record["type"] for record in await wire.stored("tokens", waiting)] == ["open"]
        for id in (cancelled, first):
            await wire.cancel(id)
            assert (await wire.answer(id)).ending["finish_reason"] == "cancelled"
        assert len((await wire.answer(waiting)).text()) == 2


async def test_calls_that_wait_for_room_get_the_logprobs_that_a_stream_gets(http):
    body, replies = asking("go", max_tokens=40, n=2, temperature=0, **LOGPROBS), []

    async def call():
        replies.append((await http.post(CHAT, json=body)).json())

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(call)
    events = read_events((await http.post(CHAT, json=body | {"stream": True, "n": 1})).text)[:-1]
    streamed = [each for event in events for each in (event.data["choices"][0]["logprobs"] or {}).get("content", [])]
    assert len(streamed) == 40
    assert [choice["logprobs"]["content"] for reply in replies for choice in reply["choices"]] == [streamed] * 8


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, asking("go", max_tokens=300, **LOGPROBS)),
        (COMPLETIONS, {"prompt": "go", "max_tokens": 400, "logprobs": 20, "n": 4}),
        ("/v1/responses", {"input": "go", "max_output_tokens": 300, "top_logprobs": 5}),
    ],
)
async def test_a_response_with_too_many_logprobs_is_an_error_that_says_what_to_do(http, path, body):
    reply = await http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large")
    assert "Ask for fewer" in reply.json()["error"]["message"]


async def test_in_a_batch_it_fails_its_line_alone(http):
    bodies = {"large": asking("go", max_tokens=300, **LOGPROBS), "small": asking("go", max_tokens=9, **LOGPROBS)}
    lines = "\n".join(json.dumps({"custom_id": id, "url": CHAT, "body": body}) for id, body in bodies.items())
    file = (await http.post("/v1/files", files={"file": lines.encode()}, data={"purpose": "batch"})).json()
    asked = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
    id = (await http.post("/v1/batches", json=asked)).json()["id"]

    async def completed():
        return (batch := (await http.get(f"/v1/batches/{id}")).json())["status"] == "completed" and batch

    batch = await eventually(completed, "the batch's end")
    answered, failed = [
        (await http.get(f"/v1/files/{batch[name]}/content")).json() for name in ("output_file_id", "error_file_id")
    ]
    assert len(answered["response"]["body"]["choices"][0]["logprobs"]["content"]) == 9
    assert (failed["custom_id"], failed["error"]["code"]) == ("large", "too_large")
