"""SmolLM2 through all four stages, seen from a plain NATS client."""

import hashlib
import json

import anyio
import jsonschema
import pytest

from support import SMOL
from support.cluster import Cluster
from support.wire import eventually, wire_to

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
AS_PERSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}}


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 48, **fields}


def thinking(text, **fields):
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "<think>\n"}]
    return chat(text, messages=messages, continue_final_message=True, **fields)


@pytest.fixture(scope="module")
def cluster(broker_url, smol):
    with Cluster(broker_url, SMOL, reasoning_parser="deepseek_r1", max_model_len=1024, threads=2) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture
async def wire(cluster):
    async with wire_to(cluster) as wire:
        yield wire


async def listen(wire, kind):
    heard = {}

    async def hear(message):
        heard.setdefault(message.subject.rpartition(".")[2], []).append(json.loads(message.data))

    await wire.client.subscribe(f"{wire.prefix}.{kind}.default.*", cb=hear)
    return heard


async def test_sixteen_mixed_requests_two_with_broken_grammars(wire):
    live, live_results = await listen(wire, "out"), await listen(wire, "results")
    bodies = {
        **{f"free{n}": chat(f"Count to {n + 2}.", max_tokens=8 + 4 * n) for n in range(4)},
        **{f"json{n}": chat(f"Ada is {30 + n} years old. Reply in JSON.", **AS_PERSON) for n in range(3)},
        **{f"think{n}": thinking("Bo is 7. Who is he?", thinking_token_budget=4 + n, **AS_PERSON) for n in range(3)},
        "regex": chat("Give a year.", structured_outputs={"regex": r"(19|20)\d\d"}),
        "choice": {"prompt": "Pick a colour:", "structured_outputs": {"choice": ["teal", "plum"]}},
        "ebnf": chat("Is ice cold?", structured_outputs={"grammar": 'root ::= ("yes" | "no") "."'}),
        "sampled": chat("Write a line about rain.", temperature=0.9, seed=3, max_tokens=12),
        "bad_ebnf": chat("Hi", structured_outputs={"grammar": "root ::= missing"}),
        "bad_regex": chat("Hi", structured_outputs={"regex": "(unclosed"}),
    }
    async with anyio.create_task_group() as tasks:
        for id, body in bodies.items():
            tasks.start_soon(wire.submit, body, id)
    answers = {id: await wire.answer(id) for id in bodies}

    errors = {id: answer.ending for id, answer in answers.items() if answer.ending["type"] == "error"}
    assert {id: (error["code"], error["stage"], error["seq"]) for id, error in errors.items()} == {
        "bad_ebnf": ("grammar_invalid", "compile", 0),
        "bad_regex": ("grammar_invalid", "compile", 0),
    }
    assert sum(bool(answer.text()) for answer in answers.values()) == 14
    for id in (id for id in bodies if id.startswith(("json", "think"))):
        jsonschema.validate(json.loads(answers[id].text()), PERSON)
    assert answers["regex"].text()[:2] in ("19", "20")
    assert answers["choice"].text() in ("teal", "plum")
    assert answers["ebnf"].text() in ("yes.", "no.")

    async def all_heard():
        return all(live.get(id, [None])[-1] == answer.ending for id, answer in answers.items())

    await eventually(all_heard, "the live events")
    assert {id: live[id] for id in bodies} == {id: answer.events for id, answer in answers.items()}
    assert {id: live_results[id] for id in bodies} == {id: [answer.result] for id, answer in answers.items()}

    late = await wire.client.jetstream().subscribe(f"{wire.prefix}.log.out.default.think0", ordered_consumer=True)
    assert [json.loads((await late.next_msg(30)).data) for _ in live["think0"]] == live["think0"]


async def test_reasoning_is_closed_by_its_budget_and_the_grammar_starts_there(wire):
    records = await listen(wire, "tokens")
    body = json.dumps(thinking("Ada is 36. Who is she?", thinking_token_budget=6, metadata={"row": 7}, **AS_PERSON))
    answer = await wire.ask(body.encode(), "budget")

    assert answer.types == ["accepted", "reasoning", "reasoning_end", "content", "done"]
    assert answer.events[0]["request_sha256"] == hashlib.sha256(body.encode()).hexdigest()
    assert answer.events[0]["checked_at_end"] == []
    assert answer.text().startswith('{"name": ')
    assert "think>" not in answer.text("reasoning")
    (event,) = [event for event in answer.events if event["type"] == "reasoning_end"]
    (record,) = [record for record in records["budget"] if record["type"] == "reasoning_end"]
    assert event["cause"] == record["cause"] == "budget"
    assert event["reasoning_tokens"] == record["reasoning_tokens"] == answer.ending["usage"]["reasoning_tokens"]
    assert answer.result["metadata"] == {"row": 7}
    assert answer.result["model"] == SMOL


async def test_a_results_message_can_be_appended_to_the_next_request(wire):
    first = chat("Name one planet. " * 8, max_tokens=8)
    message = (await wire.ask(first)).result["message"]
    second = await wire.ask(first | {"messages": [*first["messages"], message, {"role": "user", "content": "More."}]})
    assert second.text()
    assert second.ending["usage"]["cached_tokens"] >= 32


async def test_tenants_share_no_cached_prefix(wire):
    body = chat("A long and secret instruction. " * 10, max_tokens=1)
    usages = [(await wire.ask(body, tenant=tenant)).ending["usage"] for tenant in ("one", "two", "one")]
    assert [usage["cached_tokens"] > 0 for usage in usages] == [False, False, True]


async def test_logprobs_come_with_the_content(wire):
    answer = await wire.ask(chat("Say hello.", max_tokens=5, logprobs=True, top_logprobs=2))
    entries = [entry for event in answer.events for entry in event.get("logprobs", ())]
    assert "".join(entry["token"] for entry in entries) == answer.text()
    assert all(entry["top_logprobs"][0]["token"] == entry["token"] and entry["logprob"] <= 0 for entry in entries)


async def test_an_answer_that_misses_a_keyword_checked_at_the_end_is_no_success(wire):
    schema = {
        "type": "array",
        "items": {"type": "string", "pattern": "^a$"},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    answer = await wire.ask(chat("List things.", structured_outputs={"json": schema}))
    assert answer.events[0]["checked_at_end"] == ["/uniqueItems"]
    assert (answer.ending["code"], answer.ending["stage"]) == ("schema_violation", "detokenize")


async def test_check_answers_without_generating(wire):
    good = await wire.control("check.default", chat("Hi", **AS_PERSON))
    assert (good["ok"], good["checked_at_end"]) == (True, [])
    assert good["backend"] in ("xgrammar", "llguidance")
    assert (await wire.control("check.default", chat("Hi")))["ok"]
    bad = await wire.control("check.default", chat("Hi", structured_outputs={"grammar": "root ::= missing"}))
    assert (bad["ok"], bad["error"]["code"]) == (False, "grammar_invalid")
    assert "missing" in bad["error"]["message"]
    assert (await wire.control("check.default", b"{"))["error"]["code"] == "invalid_request"


BAD_INPUT = {
    "not JSON": (b"hello", "invalid_request", None),
    "empty": (b"", "invalid_request", None),
    "not UTF-8": (b'{"prompt": "\xff"}', "invalid_request", None),
    "wrong type": (chat("Hi", temperature="hot"), "invalid_request", "temperature"),
    "unknown field": (chat("Hi", max_token=3), "invalid_request", "max_token"),
    "empty prompt": ({"prompt": ""}, "invalid_request", "prompt"),
    "over-long prompt": ({"prompt": "word " * 2000}, "context_length", "prompt"),
    "two constraints": (
        chat("Hi", guided_regex="a", **AS_PERSON),
        "invalid_request",
        "response_format.json_schema.schema",
    ),
    "empty schema text": (chat("Hi", structured_outputs={"json": ""}), "invalid_request", "structured_outputs.json"),
    "no choices": (chat("Hi", structured_outputs={"choice": []}), "invalid_request", "structured_outputs.choice"),
    "another model": (chat("Hi", model="gpt-4"), "invalid_request", "model"),
    "endless timeout": (chat("Hi", timeout_s=1e9), "invalid_request", "timeout_s"),
    "absurd timeout": (chat("Hi", timeout_s=1.7e308), "invalid_request", "timeout_s"),
    "rank outside": (chat("Hi", data_parallel_rank=1), "invalid_request", "data_parallel_rank"),
}


async def test_bad_input_gets_one_error_that_names_the_field_while_a_stream_goes_on(wire):
    stream = await wire.submit(chat("Tell a story.", max_tokens=40, ignore_eos=True))
    got = {}
    for name, (body, _, _) in BAD_INPUT.items():
        (error,) = (await wire.ask(body)).events
        assert (error["stage"], error["retryable"]) == ("admission", False), name
        got[name] = (error["code"], error.get("param"))
    assert got == {name: (code, param) for name, (_, code, param) in BAD_INPUT.items()}
    assert (await wire.answer(stream)).ending["usage"]["completion_tokens"] == 40


async def test_a_refused_request_still_echoes_its_metadata(wire):
    assert (await wire.ask(chat("Hi", nonsense=1, metadata={"row": 3}))).result["metadata"] == {"row": 3}


async def test_status_names_every_worker(wire):
    status = await wire.control("status")
    assert status["model"] == SMOL
    assert [worker["stage"] for worker in status["workers"]] == ["admission", "compile", "decode", "detokenize"]
    assert status["workers"][2]["load"]["kv_pages_total"] > 0
    assert await wire.control("world_size") == {"world_size": 1}
    assert "error" in await wire.control("world_size", {"include_dp": "no"})
