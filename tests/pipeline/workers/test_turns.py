from contextlib import asynccontextmanager

import anyio

from headrace.pipeline.workers.turns import Steps, TenantTurns


async def entered(ways_in):
    """For each round, who is inside once all have had their chance. Then those leave."""
    inside, rounds = {}, []

    async def enter(name, way_in):
        async with way_in:
            inside[name] = anyio.Event()
            await inside[name].wait()

    async with anyio.create_task_group() as tasks:
        for name, way_in in ways_in.items():
            tasks.start_soon(enter, name, way_in)
        while sum(map(len, rounds)) < len(ways_in):
            await anyio.wait_all_tasks_blocked()
            rounds.append(sorted(inside))
            for name in rounds[-1]:
                inside.pop(name).set()
    return [" ".join(each) for each in rounds]


async def test_large_work_waits_only_for_its_own_tenant_and_small_work_for_nobody():
    turns = TenantTurns(2, free_up_to=9)
    sizes = {"a1": 10, "a2": 10, "a3": 10, "a4": 9, "b1": 10}
    assert await entered({name: turns.turn(name[0], size) for name, size in sizes.items()}) == ["a1 a2 a4 b1", "a3"]
    assert not turns._turns


async def test_a_tenant_has_one_step_running_and_a_quarantined_step_runs_alone():
    steps = Steps(2)
    assert await entered({name: steps.step(name[0]) for name in ("a1", "a2", "a3", "b1")}) == ["a1 b1", "a2", "a3"]
    assert await entered({name: steps.step(name, alone=name in "bc") for name in "abcde"}) == ["a", "b", "c", "d e"]
    assert steps.oldest() is None


async def test_waiting_in_a_steps_guard_counts_as_no_step():
    steps, seen = Steps(1), []

    @asynccontextmanager
    async def guard():
        seen.append(steps.oldest())
        yield
        seen.append(steps.oldest())

    async with steps.step("t", guard=guard()):
        seen.append(steps.oldest())
    assert seen == [None, 1, None]
