"""How many of a tenant's bodies are in memory in their parsed form."""

import json
from types import SimpleNamespace
from unittest.mock import AsyncMock

import anyio

from headrace.pipeline.gateway.calls import Calls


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
