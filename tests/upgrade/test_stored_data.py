"""A broker and a batch that release 1 left behind open and finish under today's stages."""

import json
import shutil
from pathlib import Path

import anyio
import jsonschema
import pytest

from headrace import Client
from support.broker import Broker
from support.client_commands import HEADRACE, environment_for
from support.cluster import Cluster
from support.wire import eventually, wire_to
from upgrade import snapshot

RELEASE_1 = Path(__file__).with_name("release_1")
SAVED = json.loads((RELEASE_1 / "broker.json").read_text())
REQUESTS = json.loads((RELEASE_1 / "requests.json").read_text())
DOWNTIME_S = 600  # Longer than the `timeout_s` of the request `overdue`.


def schema_of(body):
    return body["response_format"]["json_schema"]["schema"]


def content_of(events):
    return "".join(event["text"] for event in events if event["type"] == "content")


def without_call_ids(message):
    return message | {"tool_calls": [call["function"] for call in message["tool_calls"] or ()]}


@pytest.fixture(scope="module", params=["auto", "float32"])
async def cluster(request, tmp_path_factory):
    """Today's stages on release 1's data: with its flags unchanged, and with its arithmetic."""
    settings = {"prefix": "llm", "served_model_name": "tiny", "kv_cache_size": "16MiB", "lease": 2}
    with (
        Broker(tmp_path_factory.mktemp("broker")) as broker,
        Cluster(broker.url, RELEASE_1 / "model", compute_dtype=request.param, keep_logs=True, **settings) as cluster,
    ):
        async with wire_to(cluster) as wire:
            await snapshot.restore(wire.client, SAVED, downtime_s=DOWNTIME_S)
        cluster.start_all()
        yield cluster


@pytest.fixture
async def wire(cluster):
    async with wire_to(cluster) as wire:
        yield wire


async def test_a_request_cut_off_inside_a_json_string_goes_on_from_its_text(wire):
    id = "cut-in-json-40"
    written = content_of(snapshot.stored(SAVED, "out", id))
    assert written.startswith('{"river": "')
    assert written.count('"') == 3

    answer = await wire.answer(id)
    assert answer.text().startswith(written)
    jsonschema.validate(json.loads(answer.text()), schema_of(REQUESTS["unfinished"][id]))
    assert [record["type"] for record in await wire.stored("tokens", id)].count("claim") >= 2


async def test_every_unfinished_request_keeps_its_records_and_finishes(cluster, wire):
    for id, body in REQUESTS["unfinished"].items():
        answer, earlier_events = await wire.answer(id), snapshot.stored(SAVED, "out", id)
        assert not snapshot.stored(SAVED, "results", id)
        assert answer.events[: len(earlier_events)] == earlier_events, id
        assert answer.ending["type"] == "done", (id, answer.ending)
        assert answer.result["metadata"] == body["metadata"]
        if "response_format" in body:
            jsonschema.validate(json.loads(answer.text()), schema_of(body))
        if "tools" in body:
            (call,) = answer.result["message"]["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), body["tools"][0]["function"]["parameters"])
        if cluster.settings["compute_dtype"] == "float32":
            assert without_call_ids(answer.result["message"]) == without_call_ids(REQUESTS["unbroken_answers"][id]), id


async def test_stored_cancels_and_deadlines_are_carried_out(wire):
    for id in ("cancel-queued", "cancelled-early"):
        assert (await wire.answer(id)).ending["finish_reason"] == "cancelled"
    assert (await wire.answer("overdue")).ending["code"] == "timeout"


async def test_an_ended_request_is_replayed_and_does_not_run_again(cluster, wire):
    async def has_read_every_request():
        return (await wire.control("status"))["queues"]["admission"] == 0

    for id, body in REQUESTS["ended"].items():
        await wire.submit(body, id)
    await eventually(has_read_every_request, "admission to read the repeats")
    async with Client(cluster.url, prefix=cluster.prefix) as client:
        for id in REQUESTS["ended"]:
            events, (result,) = (snapshot.stored(SAVED, log, id) for log in ("out", "results"))
            handle = client.attach(id)
            assert [json.loads(event.encode()) async for event in handle.events()] == events
            assert json.loads((await handle.result(check=False)).encode()) == result
            assert await wire.stored("out", id) == events


async def test_a_half_done_batch_runs_no_line_twice_and_leaves_the_queues_empty(cluster, wire, tmp_path):
    def lines_of(name):
        return [json.loads(line) for line in (folder / name).read_text().splitlines()]

    async def queues_are_empty():
        return not any((await wire.control("status"))["queues"].values())

    folder = shutil.copytree(RELEASE_1 / "batch", tmp_path / "batch")
    answered = lines_of("out.jsonl")
    sent = {id for each in SAVED["messages"] if (id := each["subject"].rpartition(".")[2]).startswith("batch-")}
    assert (len(answered), len(sent), len(lines_of("in.jsonl"))) == (2, 4, 6)

    command = [*HEADRACE, "batch", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    ran = await anyio.run_process(command, env=environment_for(cluster), check=False)
    assert ran.returncode == 0, ran.stderr
    replies = lines_of("out.jsonl")
    assert replies[:2] == answered
    assert {reply["response"]["request_id"] for reply in replies[:4]} == sent
    for line, reply in zip(lines_of("in.jsonl"), replies, strict=True):
        (choice,) = reply["response"]["body"]["choices"]
        assert reply["custom_id"] == line["custom_id"]
        jsonschema.validate(json.loads(choice["message"]["content"]), schema_of(line["body"]))
    assert sorted(path.name for path in folder.iterdir()) == ["in.jsonl", "out.jsonl"]
    await eventually(queues_are_empty, "empty queues")


async def test_the_deployments_record_gains_the_weights_and_keeps_the_rest(wire):
    (saved,) = [json.loads(each["data"]) for each in SAVED["messages"] if each["stream"] == "LLM_DEPLOYMENT"]
    record = json.loads((await wire.client.jetstream().get_last_msg("LLM_DEPLOYMENT", "llm.deployment.record")).data)
    assert record.pop("weights")["format"] == "safetensors BF16"
    assert record == saved
