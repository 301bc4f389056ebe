"""/v1/files and /v1/batches through the `openai` package, which validates every reply strictly."""

import json
import os
import signal
from collections import Counter

import openai
import pytest

from headrace import Client
from headrace.pipeline.client.operator import Operator
from support import faults
from support.agent import MODEL
from support.cluster import Cluster
from support.http import CHAT, asking, base_url, plain
from support.sdks import Server
from support.wire import eventually, wire_to

OPEN = ("validating", "in_progress", "finalizing", "cancelling")


def client_of(gateway, key="k"):
    return Server(base_url(gateway), key, MODEL).openai().with_options(max_retries=0)


@pytest.fixture
async def client(agent):
    async with client_of(agent.gateway) as client:
        yield client


def line(custom_id, body, url=CHAT):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


async def start(client, lines, endpoint=CHAT, encoding="utf-8"):
    file = await client.files.create(file=("in.jsonl", "\r\n".join(lines).encode(encoding)), purpose="batch")
    return await client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


async def when(client, batch, holds=lambda batch: batch.status not in OPEN):
    async def probe():
        return holds(now := await client.batches.retrieve(batch.id)) and now

    return await eventually(probe, "the batch")


async def lines_of(client, file_id):
    return [json.loads(each) for each in (await client.files.content(file_id)).iter_lines()] if file_id else []


async def test_a_file_comes_back_as_it_was_and_goes_when_deleted(client):
    data = os.urandom(1_300_000)
    made = [await client.files.create(file=(name, data), purpose="batch") for name in ("é <b>.jsonl", "b")]
    assert (made[0].filename, made[0].bytes, await client.files.retrieve(made[0].id)) == (
        "é <b>.jsonl",
        len(data),
        made[0],
    )
    assert (await client.files.content(made[0].id)).content == data
    listed = [each.id async for each in client.files.list(limit=1, purpose="batch")]
    assert listed[:2] == [made[1].id, made[0].id]
    assert (await client.files.delete(made[0].id)).deleted
    with pytest.raises(openai.NotFoundError):
        await client.files.content(made[0].id)


async def test_a_file_expires(client):
    file = await client.files.create(file=b"{}", purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    assert file.expires_at == file.created_at + 1

    async def is_gone():
        return file.id not in [each.id async for each in client.files.list()]

    await eventually(is_gone, "the file to expire")


async def test_a_refused_upload_leaves_nothing(agent):
    async with plain(agent.gateway, headers={"x-api-key": "other"}) as http, wire_to(agent) as wire:
        big = {"file": b"x" * 600_000}
        for options, status, param in (
            ({"json": {}}, 400, None),
            ({"files": big, "data": {"purpose": "fine-tune"}}, 400, "purpose"),
            ({"files": {"other": b"x"}}, 400, "file"),
            ({"files": [*big.items(), *big.items()]}, 400, "file"),
            ({"content": b"--b\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, None),
            ({"files": {"file": b"x" * 25 * 2**20}, "data": {"purpose": "batch"}}, 429, None),
        ):
            response = await http.post("/v1/files", **options)
            assert (response.status_code, response.json()["error"]["param"]) == (status, param)
        stream, own = f"{agent.prefix.upper()}_OBJECTS", f"{agent.prefix}.object.bolt.>"
        assert not (await wire.client.jetstream().stream_info(stream, subjects_filter=own)).state.subjects


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_bad_line_fails_alone(client, encoding):
    lines = [
        line("good", asking("Hi", model=MODEL)),
        "",
        "{not json",
        line("good", asking("Again")),
        line("long", asking("x" * 2000)),
        line("model", asking("Hi", model="gpt")),
        line("url", {"prompt": "Hi"}, "/v1/completions"),
        line("two", asking("Hi", n=2)),
    ]
    batch = await when(client, await start(client, lines, encoding=encoding))
    assert (batch.status, batch.request_counts.model_dump()) == ("completed", {"total": 7, "completed": 2, "failed": 5})
    replies = {each["custom_id"]: each["response"]["body"] for each in await lines_of(client, batch.output_file_id)}
    texts = {name: [each["message"]["content"] for each in reply["choices"]] for name, reply in replies.items()}
    assert texts == {"good": ["1 messages"], "two": ["1 messages"] * 2}
    assert batch.usage.output_tokens == sum(reply["usage"]["completion_tokens"] for reply in replies.values())
    errors = {each["error"]["line"]: each["error"]["code"] for each in await lines_of(client, batch.error_file_id)}
    assert errors == {
        3: "invalid_request",
        4: "invalid_request",
        5: "context_length",
        6: "model_not_found",
        7: "invalid_request",
    }


async def test_lines_of_the_responses_api(client):
    batch = await when(client, await start(client, [line("a", {"input": "Hi"}, "/v1/responses")], "/v1/responses"))
    (answer,) = await lines_of(client, batch.output_file_id)
    assert openai.types.responses.Response.model_validate(answer["response"]["body"]).output_text == "1 messages"
    assert batch.error_file_id is None


@pytest.mark.parametrize(("count", "code"), [(0, "empty_file"), (50_001, "too_many_tasks")])
async def test_a_file_that_cannot_be_run_fails_the_batch(client, count, code):
    batch = await when(client, await start(client, ["{}"] * count))
    assert (batch.status, batch.errors.data[0].code) == ("failed", code)


async def test_another_key_gets_404(agent, client):
    batch = await when(client, await start(client, [line("a", asking("Hi"))]))
    async with client_of(agent.gateway, "other") as other:
        for call in (
            lambda: other.batches.retrieve(batch.id),
            lambda: other.batches.cancel(batch.id),
            lambda: other.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"),
            lambda: other.files.retrieve(batch.input_file_id),
            lambda: other.files.content(batch.output_file_id),
            lambda: other.files.delete(batch.output_file_id),
        ):
            with pytest.raises(openai.NotFoundError):
                await call()
        assert (await other.files.list()).data == (await other.batches.list()).data == []
    assert (await client.batches.list()).data[0] == batch


@pytest.fixture
def slow(broker_url, tiny_model, tmp_path):
    """Short answers end at once, and long ones only once the file `hurry` exists."""
    settings = {"load_model": faults.dawdling_model, "data_dir": tmp_path, "drafts": False, "lease": 1}
    with Cluster(broker_url, tiny_model, served_model_name=MODEL, max_num_seqs=256, **settings) as cluster:
        cluster.gateway = cluster.start_all("admission", "decode", "detokenize", "gateway")["gateway"]
        yield cluster


def stories(count):
    return [
        line(str(at), asking(f"Tell {at}.", max_tokens=1 if at < 20 else 200, temperature=0)) for at in range(count)
    ]


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_batch_outlives_its_gateway_and_answers_each_line_once(slow, tmp_path, harm):
    async with client_of(slow.gateway) as first:
        batch = await when(first, await start(first, stories(170)), lambda batch: batch.request_counts.completed >= 20)
    slow.gateway.send(harm)
    async with client_of(slow.start("gateway")) as second, wire_to(slow) as wire:
        (tmp_path / "hurry").touch()
        await when(second, batch, lambda batch: batch.request_counts.completed > 20)
        if harm == signal.SIGSTOP:
            slow.gateway.send(signal.SIGCONT)
        batch = await when(second, batch)
        answered = Counter(each["custom_id"] for each in await lines_of(second, batch.output_file_id))
        assert (batch.status, batch.request_counts.completed) == ("completed", 170)
        assert answered == Counter(map(str, range(170)))
        assert (await wire.client.jetstream().stream_info(f"{slow.prefix.upper()}_RESULTS")).state.messages == 170


async def test_a_cancel_keeps_what_was_done_and_a_purge_takes_everything(slow):
    async with client_of(slow.gateway) as client, wire_to(slow) as wire, Client(slow.url, prefix=slow.prefix) as own:
        batch = await when(
            client, await start(client, stories(170)), lambda batch: batch.request_counts.completed >= 20
        )
        work = await wire.client.jetstream().stream_info(f"{slow.prefix.upper()}_WORK", f"{slow.prefix}.work.decode.>")
        assert list(work.state.subjects) == [f"{slow.prefix}.work.decode.any.2.default"]
        with pytest.raises(openai.ConflictError):
            await client.files.delete(batch.input_file_id)
        assert (await client.batches.cancel(batch.id)).status == "cancelling"
        batch = await when(client, batch)
        done, left = await lines_of(client, batch.output_file_id), await lines_of(client, batch.error_file_id)
        assert (batch.status, len(done), len(left)) == ("cancelled", 20, 150)
        assert {each["error"]["code"] for each in left} == {"batch_cancelled"}
        assert (await wire.answer(f"{batch.id}-20")).ending["finish_reason"] == "cancelled"

        operator, jetstream = Operator(own._connection, "default"), wire.client.jetstream()
        await operator.purge(batch.id)
        assert [each.id for each in (await client.files.list()).data] == [batch.input_file_id]
        assert (await jetstream.stream_info(f"{slow.prefix.upper()}_RESULTS")).state.messages == 0
        await client.responses.create(model=MODEL, input="Hi", max_output_tokens=1)
        await when(client, await start(client, stories(30)), lambda batch: batch.request_counts.completed)
        await operator.purge()
        for kind in ("OBJECTS", "RESULTS", "OUT"):
            assert (await jetstream.stream_info(f"{slow.prefix.upper()}_{kind}")).state.messages == 0


async def test_a_batch_whose_window_closes_answers_the_rest_with_errors(slow):
    async with client_of(slow.gateway) as client:
        data, brief = "\n".join(stories(22)[20:]).encode(), {"anchor": "created_at", "seconds": 4}
        file = await client.files.create(file=data, purpose="batch", expires_after=brief)
        batch = await client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
        batch = await when(client, batch)
        errors = [each["error"]["code"] for each in await lines_of(client, batch.error_file_id)]
        assert (batch.status, errors) == ("expired", ["batch_expired"] * 2)
