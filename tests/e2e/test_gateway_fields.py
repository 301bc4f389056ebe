"""Other servers' fields, the token routes, several models, and generated calls to every route."""

import json
import random

import pytest

from headrace.schemas.fields import CHAT as CHAT_FIELDS
from headrace.schemas.fields import MESSAGES, RESPONSES
from support import faults
from support.agent import MODEL, THOUGHT
from support.cluster import Cluster
from support.http import CHAT, COMPLETIONS, asking, plain, read_events, texts_of
from support.wire import eventually, wire_to


@pytest.fixture
async def http(agent):
    async with plain(agent.gateway, headers={"x-api-key": "k"}) as http:
        yield http


async def reply_to(http, path, body):
    response = await http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    ("fields", "content", "reasoning", "stop_reason"),
    [
        ({"stop": ""}, "one two three", THOUGHT, None),
        ({"skip_special_tokens": False}, "one <|im_start|>two three", THOUGHT, None),
        ({"include_reasoning": False}, "one two three", None, None),
        ({"stop": ["", "two"]}, "one ", THOUGHT, "two"),
        ({"stop": "two", "include_stop_str_in_output": True}, "one two", THOUGHT, "two"),
        ({"n_predict": 2, "reasoning_effort": "none", "top_p": 0}, "on", None, None),
        ({"max_tokens": 10**6, "fit_max_tokens": True}, "one two three", THOUGHT, None),
    ],
)
async def test_a_field_is_honoured(http, fields, content, reasoning, stop_reason):
    reply = await reply_to(http, CHAT, asking("Count.") | fields)
    (choice,), timings = reply["choices"], reply["timings"]
    assert (choice["message"]["content"], choice["message"]["reasoning"]) == (content, reasoning)
    assert choice.get("stop_reason") == stop_reason
    assert 0 <= timings["queued_ms"] <= timings["first_token_ms"] <= timings["total_ms"]


async def test_a_prompt_is_cut_and_a_salt_keeps_the_cache_apart(http):
    async def usage(**fields):
        return (await reply_to(http, CHAT, asking("y" * 1500, max_tokens=4) | fields))["usage"]

    assert (await usage(truncate_prompt_tokens=-1))["prompt_tokens"] == 1020
    assert (await usage(truncate_prompt_tokens=-1, max_tokens=5000, fit_max_tokens=True))["prompt_tokens"] == 768
    usages = [await usage(truncate_prompt_tokens=100, cache_salt=salt) for salt in "aab"]
    assert [(each["prompt_tokens"], each["prompt_tokens_details"]["cached_tokens"]) for each in usages] == [
        (100, 0),
        (100, 96),
        (100, 0),
    ]


async def test_echo_puts_each_prompt_first(http):
    prompts = [f"{word}<|im_start|>assistant\n<think>\n\n</think>\n\n" for word in ("Count", "Hi")]
    body = {"prompt": prompts, "echo": True, "max_tokens": 2}
    texts = [each["text"] for each in (await reply_to(http, COMPLETIONS, body))["choices"]]
    assert texts == [prompts[0] + "on", prompts[1] + "0 "]
    streamed = await http.post(COMPLETIONS, json=body | {"stream": True})
    assert texts_of(read_events(streamed.text)) == dict(enumerate(texts))


async def test_tokens_there_and_back(http):
    text = "é<|im_end|> think" * 400
    counted = await reply_to(http, "/tokenize", {"model": MODEL, "prompt": text, "return_token_strs": True})
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 1024)
    assert counted["token_strs"][2:5] == ["<|im_end|>", "Ġ", "think"]
    assert await reply_to(http, "/detokenize", {"tokens": counted["tokens"]}) == {"prompt": text, "content": text}
    pieces = await reply_to(http, "/tokenize", {"content": "éa", "with_pieces": True})
    assert [each["piece"] for each in pieces["tokens"]] == [[0xC3], [0xA9], "a"]
    assert (await reply_to(http, "/tokenize", {"prompt": ""}))["tokens"] == []
    usage = (await reply_to(http, CHAT, asking("Hi")))["usage"]
    assert (await reply_to(http, "/tokenize", asking("Hi")))["count"] == usage["prompt_tokens"]
    finished = await reply_to(http, "/tokenize", asking("Hi", add_generation_prompt=False))
    assert (await reply_to(http, "/detokenize", {"tokens": finished["tokens"]}))["prompt"].endswith("Hi<|im_end|>\n")
    deep = json.loads('{"a":' * 198 + "1" + "}" * 198)
    assert (await http.post("/tokenize", json=asking("Hi", chat_template_kwargs=deep))).status_code < 500
    assert "reads no `documents`" in (await http.post("/tokenize", json=asking("Hi", documents=[{}]))).text
    refusal = await http.post("/detokenize", json={"tokens": [10**6]})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tokens")


async def test_a_publish_that_is_dropped_shows_in_the_status(agent):
    async def dropped():
        counts = [worker.get("dropped") for worker in (await wire.control("status"))["workers"]]
        return {"request": 1, "reused_id": 1} in counts

    async with wire_to(agent) as wire:
        refused = await wire.ask({"temprature": 1}, "used")
        assert refused.result["timings"].keys() == {"queued_ms", "first_token_ms", "total_ms"}
        await wire.submit({"temprature": 1}, "used")
        await wire.submit(asking("Another"), "used")
        await wire.submit(asking("Hi"), "no:such")
        await eventually(dropped, "the counts")


async def test_one_gateway_serves_several_deployments(agent, broker_url, tiny_model):
    with Cluster(broker_url, tiny_model, served_model_name="tiny", load_model=faults.instant_model) as tiny:
        gateway = tiny.start("gateway", serve_prefix=(agent.prefix, "absent"))
        tiny.start_all("admission", "decode", "detokenize")
        async with plain(gateway) as http:
            cards = (await http.get("/v1/models")).json()["data"]
            assert [(each["id"], each["max_model_len"]) for each in cards] == [("tiny", 2048), (MODEL, 1024)]
            for asked, served in ((None, "tiny"), ("tiny", "tiny"), (MODEL, MODEL)):
                assert (await reply_to(http, CHAT, asking("Hi", model=asked, max_tokens=2)))["model"] == served
            refusal = await http.post(CHAT, json=asking("Hi", model="gpt"))
            assert (refusal.status_code, f"`tiny`, `{MODEL}`" in refusal.text) == (404, True)

            first = await reply_to(http, "/v1/responses", {"model": "tiny", "input": "Hi", "max_output_tokens": 2})
            body = {"model": MODEL, "input": "And?", "previous_response_id": first["id"]}
            second = await reply_to(http, "/v1/responses", body)
            assert second["output"][-1]["content"][0]["text"] == "3 messages"
            assert (await http.get(f"/v1/responses/{second['id']}")).json() == second
            assert (await http.get("/v1/responses/resp_0")).status_code == 404

            assert f"{tiny.prefix}: No compile stage" in (await http.get("/health")).text
            assert (await http.get("/health", params={"prefix": agent.prefix})).status_code == 200


_SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
_TEXT = [{"type": "text", "text": "Hi"}]
SEEDS = {
    CHAT: asking(_TEXT, max_tokens=3, tools=[{"function": {"name": "f", "parameters": _SCHEMA}}], logit_bias=[[1, 2]]),
    COMPLETIONS: {"prompt": ["a"], "max_tokens": 2, "echo": True, "stream_options": {"include_usage": True}},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": _TEXT},
            {"type": "reasoning", "summary": _TEXT, "encrypted_content": "headrace1.SG0="},
            {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": _TEXT},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "f", "namespace": "n"}]},
        "text": {"format": {"type": "json_schema", "schema": _SCHEMA}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "metadata": {"a": "b"},
        "max_output_tokens": 3,
    },
    "/v1/messages": {
        "system": _TEXT,
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Hi"}}]},
            {"role": "assistant", "content": [{"type": "thinking"}, {"type": "tool_use", "id": "c", "name": "f"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": _TEXT}]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["x"],
        "max_tokens": 3,
    },
    "/v1/messages/count_tokens": asking(_TEXT, output_config={"format": {"type": "json_schema", "schema": _SCHEMA}}),
    "/tokenize": {"content": "Hi", "with_pieces": True},
    "/detokenize": {"tokens": [1, 2]},
}
NAMES = sorted({*CHAT_FIELDS, *RESPONSES, *MESSAGES} - {"timeout_s", "n", "n_cmpl"})
CALLS_OF_A_ROUTE = 80
ODD = [None, True, False, 0, -1, 1, 2**70, 0.5, "", "text", "*", "a.>", "\0é", [], [[]], [None], [{}], {}, {"type": []}]


def mutated(rng, value):
    """A copy with one place replaced, removed or added."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.2:
        return rng.choice(ODD)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutated(rng, value[key])
    return copy


@pytest.mark.parametrize("path", [*SEEDS, "/v1/batches"])
async def test_no_generated_call_gives_a_500(http, path):
    rng, seed = random.Random(path), SEEDS.get(path)
    if seed is None:
        file = (await http.post("/v1/files", files={"file": b"x"}, data={"purpose": "batch"})).json()
        seed = {
            "input_file_id": file["id"],
            "endpoint": CHAT,
            "metadata": {"a": "b"},
            "output_expires_after": {"seconds": 9},
        }
    await reply_to(http, path, seed)
    for _ in range(CALLS_OF_A_ROUTE):
        body = mutated(rng, seed) if rng.random() < 0.6 else seed | {rng.choice(NAMES): rng.choice(ODD)}
        response = await http.post(path, content=json.dumps(body))
        assert response.status_code < 500, body
        assert '"internal"' not in response.text, body


async def test_no_odd_id_or_query_gives_a_500(http):
    queries = [{}, {"stream": "x"}, {"starting_after": "-1", "limit": "9" * 30}, {"after": "*", "order": "asc"}]
    for root in ("/v1/responses", "/v1/files", "/v1/batches"):
        for rest in ("", "/*", "/%3E", "/a.b", "/a%20b/cancel", "/%0D%0A/content", "/%FF", "/" + "x" * 300):
            for method, query in zip(
                ("GET", "GET", "DELETE", "POST"), random.Random(rest).sample(queries, 4), strict=True
            ):
                status = (await http.request(method, root + rest, params=query)).status_code
                assert status in ((400, 404, 405) if rest else (200, 400, 405)), (method, root + rest)
