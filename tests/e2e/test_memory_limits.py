"""A deployment whose limits on a tenant's memory are so low that every call meets them, and still answers whole."""

import json
from functools import partial

import anyio
import pytest

from support import faults
from support.cluster import Cluster
from support.http import CHAT, COMPLETIONS, asking, base_url, plain, read_events
from support.wire import eventually, wire_to

LOGPROBS = {"logprobs": True, "top_logprobs": 5}
ENDLESS = {"prompt": "story", "max_tokens": 400, "ignore_eos": True}
STORED = {"input": "go", "max_output_tokens": 20, "top_logprobs": 5}


@pytest.fixture(scope="module")
def tight(broker_url, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tight")
    with Cluster(broker_url, tiny_model, load_model=faults.dawdling_model, data_dir=folder, drafts=False) as cluster:
        names = ("admission", "decode", "detokenize")
        stages = [cluster.launch(name, prepare=faults.with_little_memory) for name in names]
        stages.append(cluster.launch("gateway", prepare=partial(faults.with_held_replies, folder)))
        cluster.gateway = [stage.wait_ready() for stage in stages][-1]
        cluster.hurry, cluster.hold, cluster.built = folder / "hurry", folder / "hold", folder / "built"
        yield cluster


@pytest.fixture
async def http(tight):
    tight.hurry.touch()
    async with plain(tight.gateway) as http:
        yield http


async def begin(cluster, method, path, declared=0):
    """A call whose body never comes, and whose reply is never read."""
    host, port = base_url(cluster.gateway).removeprefix("http://").split(":")
    stream = await anyio.connect_tcp(host, int(port))
    await stream.send(f"{method} {path} HTTP/1.1\r\nhost: {host}\r\ncontent-length: {declared}\r\n\r\n".encode())
    return stream


async def start_batch(http, path, bodies):
    lines = "\n".join(json.dumps({"custom_id": id, "url": path, "body": body}) for id, body in bodies.items())
    file = (await http.post("/v1/files", files={"file": lines.encode()}, data={"purpose": "batch"})).json()
    asked = {"input_file_id": file["id"], "endpoint": path, "completion_window": "24h"}
    return (await http.post("/v1/batches", json=asked)).json()["id"]


async def batch_becomes(http, id, status):
    async def probe():
        return (batch := (await http.get(f"/v1/batches/{id}")).json())["status"] == status and batch

    return await eventually(probe, f"the status {status}")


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
    batch = await batch_becomes(http, await start_batch(http, CHAT, bodies), "completed")
    answered, failed = [
        (await http.get(f"/v1/files/{batch[name]}/content")).json() for name in ("output_file_id", "error_file_id")
    ]
    assert len(answered["response"]["body"]["choices"][0]["logprobs"]["content"]) == 9
    assert (failed["custom_id"], failed["error"]["code"]) == ("large", "too_large")


async def test_a_tenants_large_lines_run_one_at_a_time_and_a_batch_that_waits_can_be_cancelled(tight, http):
    tight.hurry.unlink()
    large = {"prompt": "story " * 15, "n": 8, "echo": True, "max_tokens": 2}
    async with wire_to(tight) as wire:
        first = await start_batch(
            http, COMPLETIONS, {"runs": large | {"max_tokens": 400, "ignore_eos": True}, "b": large}
        )
        await wire.seen(f"{first}-0", "accepted")
        for ending in ("cancelled", "completed"):
            other = await start_batch(http, COMPLETIONS, {"a": large})
            await batch_becomes(http, other, "in_progress")
            await wire.ask(ENDLESS | {"max_tokens": 2}, tenant="other")
            assert [await wire.stored("out", id) for id in (f"{first}-1", f"{other}-0")] == [[], []]
            await http.post(f"/v1/batches/{other if ending == 'cancelled' else first}/cancel")
            if ending == "completed":
                tight.hurry.touch()
            batch = await batch_becomes(http, other, ending)
        assert batch["request_counts"] == {"total": 1, "completed": 1, "failed": 0}


async def test_a_large_reply_to_a_call_that_can_be_repeated_is_refused_while_the_tenant_has_no_room(tight, http):
    cancel = f"/v1/responses/{(await http.post('/v1/responses', json=STORED)).json()['id']}/cancel"

    async def cancel_gets(status):
        return (await http.post(cancel)).status_code == status

    async with await begin(tight, "POST", CHAT, 2**20), await begin(tight, "POST", CHAT, 2**20 - 1024):
        await eventually(partial(cancel_gets, 429), "a refusal")
        assert (await http.post("/tokenize", json={"prompt": "a"})).status_code == 200
        assert (await http.post("/tokenize", json={"prompt": "~" * 400})).status_code == 429
    await eventually(partial(cancel_gets, 200), "the response")


async def test_retrievals_that_wait_for_their_turn_hold_up_no_other_call_and_are_not_built_once_abandoned(tight, http):
    created, replies = (await http.post("/v1/responses", json=STORED)).json(), []
    path = f"/v1/responses/{created['id']}"

    async def retrieve():
        replies.append((await http.get(path)).json())

    async def is_being_built():
        return tight.built.read_text()

    tight.built.write_text("")
    tight.hold.touch()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(retrieve)
        await eventually(is_being_built, "the first retrieval")
        async with await begin(tight, "GET", path):
            assert (await http.get("/v1/batches")).status_code == 200
        assert (await http.get("/v1/batches")).status_code == 200
        tasks.start_soon(retrieve)
        tight.hold.unlink()
    assert [reply["output"] for reply in replies] == [created["output"]] * 2
    assert tight.built.read_text() == "xx"
