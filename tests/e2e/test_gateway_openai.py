"""The official `openai` package against a whole cluster, whose small model was trained to reason and call a tool."""

import json

import openai
import pytest
from pydantic import BaseModel
from tokenizers import Tokenizer

from support.cluster import STAGES, Cluster
from support.families import FAMILIES
from support.http import asking, official
from support.recite import build_reciter
from support.turns import tool

# The package marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QWEN = FAMILIES["qwen3"]
MODEL = "acme/reciter"
SUM = asking("2+2")
RAIN = asking("Rain?", tools=[tool("sky", at={"type": "string"})])
CALL = '<think>\nAsk.\n</think>\n\n<tool_call>\n{"name": "sky", "arguments": {"at": "Oslo"}}\n</tool_call><|im_end|>'
CALLED = {
    "role": "assistant",
    "reasoning": "Ask.",
    "tool_calls": [{"id": "c", "function": {"name": "sky", "arguments": '{"at": "Oslo"}'}}],
}
RAIN_AGAIN = RAIN | {"messages": [*RAIN["messages"], CALLED, {"role": "tool", "tool_call_id": "c", "content": "wet"}]}
NOISE = {"temperature": 50, "seed": 7, "max_tokens": 24, "extra_body": {"ignore_eos": True}}


class Sum(BaseModel):
    n: int


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    lessons = [
        (SUM, QWEN.transcript("Add.", '{"n": 4}')),
        (RAIN, CALL),
        (RAIN_AGAIN, QWEN.transcript("So.", "Yes ☂")),
    ]
    return build_reciter(tmp_path_factory.mktemp("reciter"), "qwen3", lessons).folder


@pytest.fixture(scope="module")
def gateway(broker_url, folder):
    parsers = {"reasoning_parser": QWEN.reasoning, "tool_call_parser": QWEN.tools}
    with Cluster(broker_url, folder, served_model_name=MODEL, max_model_len=1024, api_key=("k",), **parsers) as cluster:
        yield cluster.start_all(*STAGES, "gateway")["gateway"]


@pytest.fixture
async def client(gateway):
    async with official(gateway, "k") as client:
        yield client


async def accumulated(client, **body):
    """A streamed reply, as the package itself joins it."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(model=MODEL, **options, **body):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def comparable(reply):
    """Without what differs between any two runs."""
    choices = [choice.model_dump(exclude_none=True) for choice in reply.choices]
    for choice in choices:
        for call in choice["message"].get("tool_calls", []):
            assert call.pop("id").startswith("call_")
            call.pop("index", None)
    return choices, reply.usage.model_dump(exclude={"prompt_tokens_details"})


async def test_parse_gives_an_instance_and_the_reasoning_under_both_names(client):
    reply = await client.chat.completions.parse(model=MODEL, response_format=Sum, **SUM)
    message, usage = reply.choices[0].message, reply.usage
    assert (message.parsed, message.reasoning, message.reasoning_content) == (Sum(n=4), "Add.", "Add.")
    assert (reply.model, reply._request_id) == (MODEL, reply.id)
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


async def test_the_stream_helper_parses_too(client):
    async with client.chat.completions.stream(model=MODEL, response_format=Sum, **SUM) as stream:
        assert (await stream.get_final_completion()).choices[0].message.parsed == Sum(n=4)


@pytest.mark.parametrize(
    "body",
    [SUM, RAIN, RAIN_AGAIN, SUM | {"max_tokens": 2}, SUM | NOISE | {"n": 3}],
    ids=["answer", "call", "after a call", "cut in thought", "three of noise"],
)
async def test_streamed_and_whole_replies_are_equal(client, body):
    whole = await client.chat.completions.create(model=MODEL, **body)
    type(whole).model_validate(whole.to_dict())
    assert comparable(await accumulated(client, **body)) == comparable(whole)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_two_turn_tool_loop(client, streamed):
    async def turn(messages):
        body = {"messages": messages, "tools": RAIN["tools"]}
        reply = await (accumulated(client, **body) if streamed else client.chat.completions.create(model=MODEL, **body))
        return reply.choices[0]

    first = await turn(RAIN["messages"])
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("sky", {"at": "Oslo"})
    second = await turn([*RAIN["messages"], first.message, {"role": "tool", "tool_call_id": call.id, "content": "wet"}])
    assert (second.finish_reason, second.message.content) == ("stop", "Yes ☂")


async def test_each_choice_has_its_own_seed_and_the_prompt_counts_once(client):
    one = await client.completions.create(model=MODEL, prompt="Hi", **NOISE)
    three = await client.completions.create(model=MODEL, prompt="Hi", n=3, **NOISE)
    unseeded = await client.completions.create(model=MODEL, prompt="Hi", n=3, **NOISE | {"seed": None})
    assert three.choices[0] == one.choices[0]
    assert len({(choice.text, choice.reasoning) for choice in three.choices + unseeded.choices}) == 6
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 72)


async def test_logprobs_spell_the_content(client):
    body = SUM | {"logprobs": True, "top_logprobs": 2}
    for reply in await client.chat.completions.create(model=MODEL, **body), await accumulated(client, **body):
        entries = reply.choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries) == b'{"n": 4}'
        assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].token == entry.token for entry in entries)


async def test_legacy_completions_take_several_prompts_an_integer_logprobs_and_16_tokens(client):
    body = {"model": MODEL, "prompt": ["One", [40, 41]], "n": 2, "logprobs": 1, "extra_body": {"regex": "[a-z]{99}"}}
    whole = await client.completions.create(**body)
    assert [(choice.index, choice.finish_reason) for choice in whole.choices] == [(n, "length") for n in range(4)]
    assert whole.usage.completion_tokens == 4 * 16
    for choice in whole.choices:
        logprobs = choice.logprobs
        assert "".join(logprobs.tokens) == choice.text
        assert logprobs.text_offset == [len("".join(logprobs.tokens[:n])) for n in range(16)]
    streamed = [""] * 4
    async for chunk in await client.completions.create(**body, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in whole.choices]


async def test_models(client):
    (model,) = (await client.models.list()).data
    assert (model.id, model.max_model_len) == (MODEL, 1024)
    assert await client.models.retrieve(MODEL) == model
    with pytest.raises(openai.NotFoundError):
        await client.models.retrieve("other")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "raised", "code", "param"),
    [
        ({"temperature": -1}, openai.BadRequestError, "invalid_request", "temperature"),
        ({"extra_body": {"tempreture": 1}}, openai.BadRequestError, "invalid_request", "tempreture"),
        (asking("long " * 1024), openai.BadRequestError, "context_length", "messages"),
        ({"n": 2, "extra_body": {"grammar": "root ::= gone"}}, openai.BadRequestError, "grammar_invalid", "grammar"),
        ({"model": "other"}, openai.NotFoundError, "model_not_found", "model"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, "invalid_api_key", None),
    ],
)
async def test_a_refusal_raises_its_class_before_any_chunk(client, stream, change, raised, code, param):
    with pytest.raises(raised) as caught:
        await client.chat.completions.create(**{"model": MODEL, "stream": stream} | SUM | change)
    assert (caught.value.code, caught.value.param) == (code, param)


async def test_one_refused_prompt_refuses_the_whole_streamed_call(client):
    with pytest.raises(openai.BadRequestError, match="prompt"):
        await client.completions.create(model=MODEL, prompt=["Fine", ""], stream=True)


async def test_an_answer_that_fails_the_final_check_raises_streamed_or_not(client, folder):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "uniqueItems": True}
    ones = {Tokenizer.from_file(f"{folder}/tokenizer.json").token_to_id("1"): 100}
    body = {"model": MODEL, "prompt": "List:", "logit_bias": ones, "max_tokens": 32}
    body["extra_body"] = {"guided_json": schema | {"minItems": 2, "maxItems": 2}}
    with pytest.raises(openai.UnprocessableEntityError, match="uniqueItems"):
        await client.completions.create(**body)
    stream = await client.completions.create(**body, stream=True)
    with pytest.raises(openai.APIError) as caught:
        [chunk async for chunk in stream]
    assert caught.value.code == "schema_violation"
