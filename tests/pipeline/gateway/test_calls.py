"""What a tenant's calls may hold in memory."""

import json
from types import SimpleNamespace
from unittest.mock import AsyncMock

import anyio
import pytest

from headrace.pipeline.api.openai.parser import call_of
from headrace.pipeline.api.responses.parser import ResponsesRequest, as_response
from headrace.pipeline.api.translation import as_completion
from headrace.pipeline.gateway.calls import Calls

TOOL = {"type": "function", "name": "f", "parameters": {"examples": [[]] * 20_000}}


def request_of(size):
    async def stream():
        yield json.dumps({"prompt": "x" * size}).encode()

    return SimpleNamespace(headers={}, stream=stream)


async def test_four_large_bodies_of_a_tenant_are_parsed_at_a_time_and_others_do_not_wait():
    home = SimpleNamespace(connection=SimpleNamespace(max_payload=2**20))
    calls = Calls(SimpleNamespace(home=home, refresh=AsyncMock()), None, None)
    parsed, entered, may_leave = [], anyio.Semaphore(0), anyio.Event()

    async def call(tenant, size):
        async with calls.body_of(tenant, request_of(size)):
            parsed.append((tenant, size))
            entered.release()
            await may_leave.wait()

    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(call, "flood", 40_000)
        for _ in range(4):
            await entered.acquire()
        for other in (("flood", 10), ("quiet", 40_000)):
            tasks.start_soon(call, *other)
            await entered.acquire()
        assert parsed == [("flood", 40_000)] * 4 + [("flood", 10), ("quiet", 40_000)]
        may_leave.set()
    assert len(parsed) == 22


def completion(**fields):
    return as_completion(call_of("text", fields, {}), 0)


@pytest.mark.parametrize(
    ("translation", "at_least"),
    [
        (completion(prompt=["x" * 100_000, [1000] * 20_000], n=8), 8 * 200_000),
        (completion(prompt="x" * 100_000, n=8, echo=True), 3 * 8 * 100_000),
        (completion(prompt="x", seed="1" * 100_000), 200_000),
        (completion(prompt="x", n=128), 128 * 32_000),
        (completion(prompt="x", n=128, logprobs=5), 128 * 96_000),
        (as_response(*ResponsesRequest({"input": "x", "tools": [TOOL]}).translate({}, "m", 0)), 20_000 * 56),
    ],
    ids=["prompts", "echoes", "seed", "choices", "logprobs", "tools that a response repeats"],
)
def test_a_call_counts_with_all_that_it_holds(translation, at_least):
    deployment = SimpleNamespace(connection=SimpleNamespace(connected=True))
    assert Calls(None, None, None).check_can_run("t", deployment, translation) >= at_least
