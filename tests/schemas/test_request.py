import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from headrace.schemas.aliases import CONSTRAINT_ALIASES
from headrace.schemas.errors import RequestError
from headrace.schemas.limits import MAX_MESSAGES, MAX_PARTS
from headrace.schemas.request import MAX_METADATA_BYTES, Request, metadata_of, parse_request
from headrace.schemas.results import FunctionCall, Message, ToolCall

SCHEMA = {"type": "object", "properties": {"b": {"default": None}, "a": {}}}


def parse(**body):
    return parse_request(json.dumps(({} if "messages" in body else {"prompt": "Hi"}) | body).encode())


def failure_of(call):
    with pytest.raises(RequestError) as caught:
        call()
    return caught.value.failure


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"guided_json": json.dumps(SCHEMA)},
        {"json_schema": SCHEMA, "response_format": {"type": "text"}},
    ],
)
def test_every_spelling_of_a_schema_means_the_same(body):
    constraint = parse(**body, json_layout="compact").constraint
    assert (constraint.kind, constraint.source, constraint.layout) == ("json", json.dumps(SCHEMA), "compact")


@pytest.mark.parametrize(
    ("body", "budget"),
    [
        ({"reasoning_budget_tokens": 5}, 5),
        ({"custom_params": {"thinking_budget": 0}}, 0),
        ({"nvext": {"max_thinking_tokens": 5}, "thinking_token_budget": 5}, 5),
        ({"thinking_budget_tokens": -1}, None),
    ],
)
def test_every_spelling_of_a_budget_means_the_same(body, budget):
    assert parse(**body).thinking_token_budget == budget


def test_null_and_inert_fields_change_nothing():
    assert parse(user="me", store=True, n=1, temperature=None, tools=None, guided_json=None) == parse()


def test_openais_cache_hints_are_accepted():
    part = {"type": "text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit"}}
    request = parse(messages=[{"role": "user", "content": [part]}], prompt_cache_options={"ttl": "30m"})
    assert request.messages[0].content[0].model_dump() == {"type": "text", "text": "Hi"}


def test_add_generation_prompt_is_taken_where_it_changes_nothing():
    assert parse(add_generation_prompt=True) == parse()
    assert parse(add_generation_prompt=False, continue_final_message=True) == parse(continue_final_message=True)
    for continues in (False, True):
        with pytest.raises(RequestError, match="`add_generation_prompt` can only be the opposite"):
            parse(add_generation_prompt=continues, continue_final_message=continues)


def test_a_results_message_can_be_sent_back():
    message = Message(reasoning="Hm", tool_calls=(ToolCall(id="1", function=FunctionCall(name="f", arguments="{}")),))
    assert parse(messages=[json.loads(message.encode())]).messages[0].tool_calls[0].function.name == "f"


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "`temperature`"),
        ({"tool_choice": {"function": {"nam": "f", "name": "f"}}}, "tool_choice.function.nam", "`name`"),
        ({"tool_choice": {"functon": {}, "function": {"name": "f"}}}, "tool_choice.functon", "`function`"),
        ({"structured_outputs": {"jsn": {}}}, "structured_outputs.jsn", "`json`"),
        ({"functions": [{"name": "f"}]}, "functions", "`tools`"),
        ({"max_tokens": "5"}, "max_tokens", "integer"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"top_p": -0.1}, "top_p", "above 0"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1, -1]}, "prompt[1]", "at least 0"),
        ({"prompt": "\ud800"}, "prompt", "surrogate"),
        ({"prompt": None}, "messages", "Give"),
        ({"messages": []}, "messages", "empty"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role", "assistant"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].type",
            "text",
        ),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"stop": [1]}, "stop[0]", "string"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x", "match"),
        ({"n": 2}, "n", "gateway"),
        ({"max_tokens": 1, "min_tokens": 2}, "min_tokens", "above"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "two constraints"),
        ({"structured_outputs": {"json": ""}}, "structured_outputs.json", "empty"),
        ({"structured_outputs": {"json_object": False}}, "structured_outputs.json_object", "no constraint"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "one or more"),
        ({"response_format": {"type": "json_schema"}}, "response_format.schema", "required"),
        ({"thinking_token_budget": 1, "reasoning_budget_tokens": 2}, "reasoning_budget_tokens", "differ"),
    ],
)
def test_an_error_names_the_field_and_what_to_change(body, param, words):
    failure = failure_of(lambda: parse(**body))
    assert (failure.code, failure.param) == ("invalid_request", param)
    assert words in failure.message


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"seed": %s}' % (b"9" * 5000), b'{"prompt": "a", "prompt": "b"}'],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_no_request_is_refused(body):
    assert failure_of(lambda: parse_request(body)).code == "invalid_request"


def test_a_refused_body_keeps_its_metadata_where_that_is_usable():
    given = [{"row": 7}, None, "text", {"row": "x" * MAX_METADATA_BYTES}]
    found = [metadata_of(json.dumps({"temprature": 1, "metadata": each}).encode()) for each in given]
    assert found == [{"row": 7}, None, None, None]
    assert metadata_of(b'{"metadata": {"row": 7}') is None


def test_size_limits_have_their_own_codes():
    assert failure_of(lambda: parse(metadata={"a": "x" * 20_000})).code == "too_large"
    deep = json.loads('{"items": ' * 300 + "{}" + "}" * 300)
    assert failure_of(lambda: parse(guided_json=deep)).code == "grammar_too_complex"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [{}] * 300_000}, "100000 objects"),
        ({"prompt": 'a\\"\\', "metadata": {"a": [[]] * MAX_PARTS}}, "100000 objects"),
        ({"messages": [{}] * (MAX_MESSAGES + 1)}, "4096 messages"),
        (dict.fromkeys(map(str, range(300)), 0), "256 fields"),
    ],
    ids=["empty messages", "after escapes", "messages", "fields"],
)
def test_too_many_parts_are_refused_before_validation(body, words, monkeypatch):
    monkeypatch.setattr(Request, "model_validate", None)
    failure = failure_of(lambda: parse_request(json.dumps(body).encode()))
    assert (failure.code, words in failure.message) == ("too_large", True)


def test_brackets_in_text_are_no_parts():
    text = '\\"{[:' * MAX_PARTS
    assert parse_request(json.dumps({"prompt": text}).encode()).prompt == text


@pytest.mark.parametrize(
    "body",
    [{"prompt": [-1] * 999}, {"messages": [{}] * 999}, {"messages": [{"role": "user", "content": [{}] * 999}]}],
    ids=["tokens", "messages", "parts"],
)
def test_validation_stops_at_a_lists_first_wrong_item(body):
    with pytest.raises(ValidationError) as raised:
        Request.model_validate(body)
    assert raised.value.error_count() < 5


_NAMES = st.sampled_from([*Request.model_fields, *sorted(CONSTRAINT_ALIASES), "nvext", "n"])
_KEYS = st.sampled_from(["type", "role", "content", "function", "name", "json", "schema", "json_schema", "x"])
_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 10**400, 0.5, "", "text", "user", "function", "json_schema"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(_NAMES, _VALUES, max_size=3))
def test_any_body_gives_a_request_or_an_error_that_names_a_field(body):
    try:
        outcome = parse(**body)
    except RequestError as error:
        outcome = error.failure.param
    assert isinstance(outcome, Request | str)
