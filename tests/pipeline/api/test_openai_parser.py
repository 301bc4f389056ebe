import json

import pytest

from headrace.pipeline.api.openai.errors import HttpError
from headrace.pipeline.api.openai.parser import parse_call
from headrace.schemas.request import parse_request
from support.http import asking

HI = asking("Hi")
KEYED = {"idempotency-key": "k"}


def read(body, headers=None, endpoint="chat"):
    return parse_call(endpoint, json.dumps(body).encode(), headers or {}, "m")


def requests_of(call):
    return [parse_request(call.request_body(choice)) for choice in call.choices]


def test_a_call_is_whole_unless_it_asks_for_a_stream():
    assert [requests_of(read(HI | {"stream": asked}))[0].stream for asked in (None, False, True)] == [
        False,
        False,
        True,
    ]


def test_a_schema_keeps_the_order_of_its_properties():
    schema = {"properties": {"z": {}, "a": {}}}
    (request,) = requests_of(read(HI | {"guided_json": schema}, KEYED))
    assert request.constraint.source == json.dumps(schema)


@pytest.mark.parametrize("seed", [0, -(2**63), 2**64 - 2])
def test_seeds_are_legal_and_shared_by_no_two_choices(seed):
    seeds = [each.seed for near in (seed, seed + 1) for each in requests_of(read(HI | {"seed": near, "n": 128}))]
    assert (seeds[0], len(set(seeds))) == (seed, 256)


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_choices_go_prompt_by_prompt(prompt, prompts):
    call = read({"prompt": prompt, "n": 2, "best_of": 2, "echo": False, "suffix": ""}, endpoint="text")
    assert [(each.prompt, each.token_limit) for each in requests_of(call)] == [(p, 16) for p in prompts for _ in "12"]
    assert len({call.request_id(choice) for choice in call.choices}) == len(call.choices)


@pytest.mark.parametrize(
    ("given", "meant"), [(0, (True, 0)), (5, (True, 5)), (True, (True, None)), (None, (False, None))]
)
def test_legacy_logprobs(given, meant):
    (request,) = requests_of(read({"prompt": "a", "logprobs": given}, endpoint="text"))
    assert (request.logprobs, request.top_logprobs) == meant


def test_a_whole_number_may_have_a_point():
    assert requests_of(read(HI | {"n": 2.0, "seed": 7.0})) == requests_of(read(HI | {"n": 2, "seed": 7}))


def test_any_text_is_a_safe_idempotency_key():
    ids = {read(HI, {"idempotency-key": key}).id for key in ("a.b", "a b", ">", "é", "a.b")}
    assert len(ids) == 4
    assert all(id.removeprefix("chatcmpl-").isalnum() for id in ids)


@pytest.mark.parametrize(
    ("endpoint", "body", "headers", "param"),
    [
        ("chat", {}, {}, "messages"),
        ("chat", {"prompt": "a"}, {}, "prompt"),
        *(("chat", HI | {"n": n}, {}, "n") for n in (0, 129, True, 1.5, "2")),
        ("chat", HI | {"stream": "yes"}, {}, "stream"),
        ("chat", HI | {"stream_options": []}, {}, "stream_options"),
        ("chat", HI | {"stream_options": {"include_usage": 1}}, {}, "stream_options.include_usage"),
        ("chat", HI | {"user": "\ud800"}, {}, "user"),
        *(("chat", HI, {"x-data-parallel-rank": rank}, "X-data-parallel-rank") for rank in ("", "-1", "1.0", "²")),
        ("chat", HI | {"data_parallel_rank": 0}, {"x-data-parallel-rank": "1"}, "X-data-parallel-rank"),
        *(("chat", HI, {"idempotency-key": key}, "Idempotency-Key") for key in ("", "k" * 256)),
        ("chat", HI | {"stream": True}, {"last-event-id": "1"}, "Last-Event-ID"),
        ("chat", HI, KEYED | {"last-event-id": "1"}, "Last-Event-ID"),
        *(("chat", HI | {"stream": True}, KEYED | {"last-event-id": id}, "Last-Event-ID") for id in ("x", "1.2")),
        ("text", {}, {}, "prompt"),
        ("text", HI, {}, "messages"),
        ("text", {"prompt": "a", "tools": []}, {}, "tools"),
        ("text", {"prompt": "a", "suffix": "b"}, {}, "suffix"),
        ("text", {"prompt": "a", "best_of": 2}, {}, "best_of"),
        *(("text", {"prompt": "a", "logprobs": count}, {}, "logprobs") for count in (-1, 21, "1")),
        ("text", {"prompt": ["a"] * 65, "n": 2}, {}, "prompt"),
    ],
)
def test_a_refusal_names_the_field(endpoint, body, headers, param):
    with pytest.raises(HttpError) as caught:
        read(body, headers, endpoint)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param in str(caught.value)
