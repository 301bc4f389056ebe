"""/v1/responses through the `openai` package, which validates every reply and event strictly."""

import json

import openai
import pytest

from support import faults
from support.agent import FORECAST, MODEL, THOUGHT, agent_cluster
from support.cluster import STAGES, Cluster
from support.http import base_url, plain
from support.sdks import Server
from support.wire import eventually, wire_to

SKY = {"type": "function", "name": "sky", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}


def client_of(gateway, key="k"):
    return Server(base_url(gateway), key, MODEL).openai().with_options(max_retries=0)


@pytest.fixture
async def responses(agent):
    async with client_of(agent.gateway) as client:
        yield client.responses


async def events_of(stream):
    return [event.model_dump(exclude_unset=True) async for event in await stream]


def names_of(events):
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for at, name in enumerate(names) if names[at - 1 : at] != [name]]


async def test_a_stream_has_every_event_in_order_and_ends_with_what_is_retrieved(responses):
    events = await events_of(responses.create(model=MODEL, input="Hi", metadata={"row": "7"}, stream=True))
    assert names_of(events) == [
        *("created", "in_progress", "output_item.added", "reasoning_text.delta", "reasoning_text.done"),
        *("output_item.done", "output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    stored = await responses.retrieve(events[0]["response"]["id"])
    assert stored.model_dump(exclude_unset=True) == events[-1]["response"]
    assert (stored.output[0].content[0].text, stored.output_text) == (THOUGHT, "1 messages")
    assert (stored.metadata, stored.usage.output_tokens_details.reasoning_tokens > 0) == ({"row": "7"}, True)
    assert 0 <= stored.timings["queued_ms"] <= stored.timings["first_token_ms"] <= stored.timings["total_ms"]


async def test_a_summary_is_the_reasoning_and_it_can_come_back_encoded(responses):
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "store": False}
    events = await events_of(responses.create(model=MODEL, input="Hi", stream=True, **asked))
    assert "".join(each["delta"] for each in events if "summary_text.delta" in each["type"]) == THOUGHT
    assert events[-1]["response"]["output"][0]["encrypted_content"]
    with pytest.raises(openai.NotFoundError):
        await responses.retrieve(events[0]["response"]["id"])


async def test_a_conversation_goes_on_without_its_instructions_and_outlives_its_first_response(responses):
    first = await responses.create(model=MODEL, input="Hi", instructions="Be brief.")
    second = await responses.create(model=MODEL, input="And?", previous_response_id=first.id)
    await responses.delete(first.id)
    third = await responses.create(model=MODEL, input="So?", previous_response_id=second.id)
    assert [each.output_text for each in (first, second, third)] == ["2 messages", "3 messages", "5 messages"]
    with pytest.raises(openai.NotFoundError) as caught:
        await responses.create(model=MODEL, input="So?", previous_response_id=first.id)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


async def test_references_stand_for_the_items(responses):
    first = await responses.create(model=MODEL, input="Rain?", tools=[SKY])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "wet"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    by_value, by_id = [
        await responses.create(model=MODEL, tools=[SKY], input=[{"role": "user", "content": "Rain?"}, *items, result])
        for items in (first.output, references)
    ]
    assert (by_id.output_text, by_id.usage.input_tokens) == (FORECAST, by_value.usage.input_tokens)


async def test_codexs_kinds_of_tool(responses):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "mcp__met__", "description": "", "tools": [SKY]}]
    call = (await responses.create(model=MODEL, input="Rain?", tools=tools)).output[-1]
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("mcp__met__", "sky", {"at": "Oslo"})
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}}]
    events = await events_of(responses.create(model=MODEL, input="Fix.", tools=tools, stream=True))
    call = events[-1]["response"]["output"][-1]
    assert (call["type"], call["input"]) == ("custom_tool_call", "a\nb")
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "wet"}
    assert (await responses.create(model=MODEL, input=[call, result], tools=tools)).output_text == FORECAST


async def test_a_call_that_fails_the_final_check_is_never_done(responses):
    strict = SKY | {"parameters": SKY["parameters"] | {"not": {"properties": {"at": {"pattern": "(?=O)O"}}}}}
    events = await events_of(responses.create(model=MODEL, input="Rain?", tools=[strict], stream=True))
    failed = events[-1]["response"]
    assert (events[-1]["type"], failed["error"]["type"]) == ("response.failed", "schema_violation")
    assert [each["item"]["type"] for each in events if each["type"].endswith("item.done")] == ["reasoning"]
    assert (await responses.retrieve(failed["id"])).model_dump(exclude_unset=True) == failed


async def test_limits(responses):
    cut = await responses.create(model=MODEL, input="Hi", max_output_tokens=3, reasoning={"effort": "none"})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (await responses.create(model=MODEL, input="Hi", max_output_tokens=10**6)).status == "completed"
    with pytest.raises(openai.BadRequestError) as caught:
        await responses.create(model=MODEL, input="x" * 2000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


async def test_logprobs_are_also_retrieved(responses):
    made = await responses.create(model=MODEL, input="Hi", top_logprobs=2)
    logprobs = (await responses.retrieve(made.id)).output[-1].content[0].logprobs
    assert "".join(each.token for each in logprobs) == made.output_text
    assert {len(each.top_logprobs) for each in logprobs} == {2}


async def test_another_key_gets_404(agent, responses):
    made = await responses.create(model=MODEL, input="Hi")
    async with client_of(agent.gateway, "other") as other:
        for call in (
            lambda: other.responses.retrieve(made.id),
            lambda: other.responses.retrieve(made.id, stream=True),
            lambda: other.responses.cancel(made.id),
            lambda: other.responses.delete(made.id),
            lambda: other.responses.create(model=MODEL, input="Hi", previous_response_id=made.id),
            lambda: other.responses.create(model=MODEL, input=[{"id": made.output[-1].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                await call()
    assert (await responses.retrieve(made.id)).status == "completed"


async def test_a_key_stores_one_response(responses):
    key = {"extra_headers": {"idempotency-key": "one response"}, "model": MODEL}
    first, again = [await responses.create(input="Hi", **key) for _ in range(2)]
    assert first == again
    with pytest.raises(openai.UnprocessableEntityError):
        await responses.create(input="Bye", background=True, **key)


@pytest.mark.parametrize("first", [{"background": True}, {"store": False}])
async def test_a_key_is_for_one_body_whatever_its_first_call_stored(responses, first):
    key = {"extra_headers": {"idempotency-key": str(first)}, "model": MODEL, "input": "Hi"}
    made = await responses.create(**key, **first)
    with pytest.raises(openai.UnprocessableEntityError):
        await responses.create(**key, background=first.get("background"), extra_body={"seed": 5})
    if not made.store:
        with pytest.raises(openai.NotFoundError):
            await responses.retrieve(made.id)


async def test_what_would_be_lost_is_refused(responses):
    made = await responses.create(model=MODEL, input="Hi")
    with pytest.raises(openai.NotFoundError):
        await responses.create(model=MODEL, input=[{"id": made.output[-1].id + "7"}])
    with pytest.raises(openai.BadRequestError, match="belongs in `parameters`"):
        await responses.create(model=MODEL, input="Hi", tools=[{"type": "function", "name": "f", "input_schema": {}}])


async def test_a_background_stream_outlives_its_gateway_and_its_worker(broker_url, tiny_model, tmp_path):
    settings = {"load_model": faults.dawdling_model, "data_dir": tmp_path, "drafts": False, "lease": 1}
    story = {"input": "Tell.", "max_output_tokens": 400, "temperature": 0, "model": MODEL}
    with Cluster(broker_url, tiny_model, served_model_name=MODEL, **settings) as cluster:
        second = cluster.launch("gateway")
        stages = cluster.start_all("admission", "detokenize", "gateway")
        async with client_of(stages["gateway"]) as first, client_of(second.wait_ready()) as other:
            waiting = await first.responses.create(background=True, **story)
            assert (waiting.status, (await other.responses.retrieve(waiting.id)).status) == ("queued", "queued")
            with pytest.raises(openai.ConflictError):
                await other.responses.create(previous_response_id=waiting.id, **story)
            assert (await other.responses.cancel(waiting.id)).status == "cancelled"

            decode, seen = cluster.start("decode"), []
            async with await first.responses.create(background=True, stream=True, **story) as stream:
                while len(seen) < 8:
                    seen.append((await anext(stream)).model_dump(exclude_unset=True))
                stages["gateway"].kill()
                decode.kill()
            id = seen[0]["response"]["id"]
            assert (await other.responses.retrieve(id)).status == "in_progress"
            (tmp_path / "hurry").touch()
            cluster.start("decode")
            rest = await events_of(
                other.responses.retrieve(id, stream=True, starting_after=seen[-1]["sequence_number"])
            )
            assert seen + rest == await events_of(other.responses.retrieve(id, stream=True))
            assert [event["sequence_number"] for event in seen + rest] == list(range(len(seen + rest)))
            text = "".join(event["delta"] for event in seen + rest if "delta" in event)
            assert text == (await other.responses.create(**story)).output_text

            async with wire_to(cluster) as wire:
                await wire.client.jetstream().purge_stream(f"{cluster.prefix.upper()}_OUT")
            assert (await other.responses.retrieve(id)).output_text == text
            with pytest.raises(openai.APIStatusError, match="410"):
                await other.responses.retrieve(id, stream=True, starting_after=3)


async def test_a_tenants_oldest_responses_make_room_for_its_new_ones_and_spare_the_others(broker_url, tmp_path):
    async def store(key):
        headers = {"authorization": f"Bearer {key}"}
        body = {"input": "Hi", "max_output_tokens": 1, "tools": [SKY | {"description": "x" * 30_000}]}
        return await http.post("/v1/responses", json=body | {"tool_choice": "none"}, headers=headers)

    async def is_kept(response, key):
        return (await http.get(f"/v1/responses/{response.json()['id']}", headers={"x-api-key": key})).is_success

    with agent_cluster(broker_url, tmp_path, storage_size="8MiB") as cluster:
        refusing = cluster.launch("gateway", when_full="refuse")
        async with plain(cluster.start_all(*STAGES, "gateway")["gateway"]) as http:
            others, own = await store("other"), [await store("k") for _ in range(40)]
            assert {each.status_code for each in own} == {200}
            assert [await is_kept(*each) for each in ((others, "other"), (own[0], "k"), (own[-1], "k"))] == [1, 0, 1]
        async with plain(refusing.wait_ready()) as http:

            async def is_refused():
                return (await store("k")).status_code == 429

            await eventually(is_refused, "a refusal")
            assert await is_kept(own[-1], "k")
            assert (await store("other")).status_code == 200
