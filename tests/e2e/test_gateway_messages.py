"""/v1/messages through the `anthropic` package, which validates every reply and event strictly."""

import pytest

from support.agent import MODEL, PERSON, THOUGHT
from support.http import asking, base_url
from support.sdks import Server

HI = asking("Hi", model=MODEL, max_tokens=200)
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 100}}


@pytest.fixture
async def client(agent):
    async with Server(base_url(agent.gateway), "k", MODEL).anthropic() as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def send(request, client):
    async def stream(**fields):
        async with client.messages.stream(**fields) as events:
            return await events.get_final_message()

    return stream if request.param else client.messages.create


async def test_it_thinks_only_when_asked(send):
    assert [block.text for block in (await send(**HI)).content] == ["1 messages"]
    for thinking in (THINKING, {"thinking": {"type": "adaptive"}}):
        reply = await send(**HI, **thinking)
        assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == (
            THOUGHT,
            "1 messages",
            "end_turn",
        )
    hidden = (await send(**HI, thinking=THINKING["thinking"] | {"display": "omitted"})).content[0]
    assert (hidden.thinking, len(hidden.signature) > len(reply.content[0].signature)) == ("", True)


async def test_each_way_to_end(send):
    stopped = await send(**HI, stop_sequences=["zzz", "ss"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("1 me", "stop_sequence", "ss")
    assert (await send(**HI | {"max_tokens": 2})).stop_reason == "max_tokens"
    assert (await send(**HI | asking("x" * 1000))).stop_reason == "model_context_window_exceeded"
    tools = [{"name": "sky", "input_schema": {"type": "object", "properties": {"at": {"type": "string"}}}}]
    call = await send(**HI, tools=tools, tool_choice={"type": "any"})
    assert (call.stop_reason, call.content[0].name, call.content[0].input) == ("tool_use", "sky", {"at": "Oslo"})


async def test_a_final_assistant_message_is_continued(send):
    messages = [{"role": "user", "content": "Ada"}, {"role": "assistant", "content": '<think>\n\n</think>\n\n{"name"'}]
    assert (await send(**HI | {"messages": messages})).content[0].text == f': "Ada", "age": {PERSON["age"]}}}'


async def test_the_count_is_the_usage_with_the_cached_tokens(client, send):
    system = [{"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}]
    count = await client.messages.count_tokens(model=MODEL, messages=HI["messages"], system=system)
    await send(**HI, system=system)
    usage = (await send(**HI, system=[{"type": "text", "text": "x-anthropic-billing-header: 1"}, *system])).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens > usage.input_tokens
    assert (await client.messages.count_tokens(**asking("x" * 5000, model=MODEL))).input_tokens > 5000


@pytest.mark.parametrize(
    ("change", "status", "kind", "words"),
    [
        (asking("x" * 2000), 400, "invalid_request_error", "prompt is too long"),
        (asking([{"type": "image", "source": {}}]), 400, "invalid_request_error", "`messages[0].content[0].type`"),
        ({"tools": [{"name": "f", "input_schema": {"type": "string"}}]}, 400, "invalid_request_error", "input_schema"),
        ({"tools": [{"name": "bash", "type": "bash_20250124"}]}, 400, "invalid_request_error", "`tools[0].type`"),
        ({"model": "claude"}, 404, "not_found_error", MODEL),
        ({"extra_headers": {"Authorization": "", "X-Api-Key": "wrong"}}, 401, "authentication_error", "x-api-key"),
    ],
)
async def test_errors_have_anthropics_shape(send, change, status, kind, words):
    import anthropic

    with pytest.raises(anthropic.APIStatusError) as caught:
        await send(**HI | change)
    body = caught.value.body
    assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


async def test_an_answer_that_fails_the_final_check_raises(send):
    import anthropic

    schema = {"type": "object", "properties": {"name": {"type": "string", "pattern": "a(?=B)|A(?!d)"}, "age": {}}}
    with pytest.raises(anthropic.APIStatusError, match=r"does not satisfy `output_config\.format\.schema`"):
        await send(**HI | asking("Ada"), output_config={"format": {"type": "json_schema", "schema": schema}})


async def test_the_models_are_listed(client):
    assert [model.id async for model in client.models.list()] == [MODEL]
