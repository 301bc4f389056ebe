import anyio
import pytest

from headrace.pipeline.api.openai.errors import HttpError
from headrace.pipeline.gateway.kept_logprobs import KeptLogprobs

MIB = 2**20


async def test_past_a_tenants_limit_only_its_first_call_and_its_small_ones_go_on():
    kept, done = KeptLogprobs(), []

    async def call(name, tenant, size):
        with kept.for_call(tenant) as keep:
            await keep(size)
            done.append(name)

    async with anyio.create_task_group() as tasks:
        with kept.for_call("t") as keep:
            await keep(30 * MIB)
            for each in (("fits", "t", MIB), ("waits", "t", 3 * MIB), ("small", "t", 1000), ("other", "u", 40 * MIB)):
                tasks.start_soon(call, *each)
            await anyio.wait_all_tasks_blocked()
            await keep(48 * MIB)
            assert done == ["fits", "small", "other"]
    assert done[-1] == "waits"


async def test_a_call_that_starts_again_gives_up_its_room_and_its_place():
    kept = KeptLogprobs()
    with kept.for_call("t") as first, kept.for_call("t") as second, anyio.fail_after(10):
        await first(40 * MIB)
        await first(0)
        await second(40 * MIB)
        with anyio.move_on_after(0.01) as waiting:
            await first(MIB)
    assert waiting.cancelled_caught


async def test_one_response_has_a_limit():
    with KeptLogprobs().for_call("t") as keep, pytest.raises(HttpError, match="48 MiB of logprobs") as raised:
        await keep(48 * MIB + 1)
    assert (raised.value.status, raised.value.retryable) == (413, False)
