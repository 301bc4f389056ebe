"""The table of fields against the parsers, and against the request types of the `openai` package."""

import json

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from headrace.pipeline.api.anthropic.parser import translate
from headrace.pipeline.api.responses.parser import ResponsesRequest
from headrace.schemas.errors import RequestError
from headrace.schemas.fields import CHAT, MESSAGES, RESPONSES
from headrace.schemas.request import Request, parse_request
from support.http import asking


def chat(fields):
    return parse_request(json.dumps(asking("Hi") | fields).encode())


def responses(fields):
    return parse_request(ResponsesRequest({"input": "Hi"} | fields).translate({}, "m", 0)[0].request_body(0))


def messages(fields):
    return parse_request(translate(asking("Hi", max_tokens=9) | fields, {}, model_reasons=True).call.request_body(0))


APIS = [(CHAT, chat), (RESPONSES, responses), (MESSAGES, messages)]


@pytest.mark.parametrize(("table", "parse"), APIS, ids=["chat", "responses", "messages"])
def test_each_field_is_treated_as_the_table_says(table, parse):
    for name, rule in table.items():
        for value in [{"any": "value"}] if rule.treatment == "hint" else rule.neutral:
            assert parse({name: value}) == parse({}), name
        if rule.treatment == "hint":
            continue
        # An honoured field is read, so a value of no legal type must be refused, or must reach the request.
        try:
            assert parse({name: [[[0.5]]]}) != parse({}) or name == "include", name
        except Exception as error:  # noqa: BLE001
            message = str(error)
        else:
            message = None
        assert rule.treatment == "honoured" or (f"`{name}`" in message and rule.note in message), name
        assert not message or (message.startswith(("`", "Give")) and "Unknown" not in message), (name, message)


def test_no_field_of_the_makers_or_of_ours_is_missing():
    from anthropic.types import message_create_params
    from anthropic.types.beta import message_create_params as beta_params

    for table, kind in (
        (CHAT, chat_params.CompletionCreateParamsBase),
        (CHAT, completion_create_params.CompletionCreateParamsBase),
        (RESPONSES, response_create_params.ResponseCreateParamsBase),
        (MESSAGES, message_create_params.MessageCreateParamsBase),
        (MESSAGES, beta_params.MessageCreateParamsBase),
    ):
        assert kind.__annotations__.keys() - table.keys() <= {"betas"}  # It is sent as a header.
    assert all(CHAT[name].treatment == "honoured" for name in Request.model_fields)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.2, "n_predict": 5}, {"repetition_penalty": 1.2, "max_tokens": 5}),
        ({"n_predict": -1, "n_probs": 0, "stop": ""}, {}),
        ({"n_probs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"top_p": 0}, {"top_p": 1, "top_k": 1}),
        ({"logit_bias": [[5, False], [6, 1.5]]}, {"logit_bias": {"5": -100, "6": 1.5}}),
        (
            asking(["a", {"type": "input_text", "text": "b", "cache_control": {}}]),
            asking([{"type": "text", "text": t} for t in "ab"]),
        ),
    ],
)
def test_another_spelling_means_the_same(theirs, ours):
    assert chat(theirs) == chat(ours)


def test_what_a_client_was_given_can_come_back():
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    clean = {"role": "assistant", "content": [], "reasoning": "Hm", "tool_calls": [call]}
    returned = clean | {
        "id": "m",
        "reasoning": None,
        "content": [{"type": "thinking", "thinking": "Hm"}],
        "provider_specific_fields": {"refusal": None},
        "function_call": None,
        "tool_calls": [call | {"index": 0, "extra_content": {}}],
    }
    tools = [{"function": {"name": "f", "defer_loading": False}, "cache_control": {}}]
    assert chat({"messages": [returned], "tools": tools}) == chat(
        {"messages": [clean], "tools": [{"function": {"name": "f"}}]}
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"tools": [{"function": {"name": "f", "paramters": {"type": "object"}}}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]}, "tools[0].function"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
    ],
)
def test_what_would_change_the_answer_is_not_ignored(fields, param):
    with pytest.raises(RequestError) as caught:
        chat(fields)
    assert caught.value.failure.param == param
