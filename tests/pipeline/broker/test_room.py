"""How writers share the question of how much room a stream has."""

import anyio
import anyio.lowlevel

from headrace.pipeline.broker.room import Room


class SlowStream:
    def __init__(self):
        self.calls, self.answer = 0, anyio.Event()

    async def info(self):
        self.calls += 1
        await self.answer.wait()
        return {"config": {"max_bytes": 2**30}, "state": {"bytes": 0}}


async def test_waiting_writers_share_one_call_and_go_on_together():
    stream, served = SlowStream(), []
    room = Room(stream.info)

    async def write():
        served.append(await room.take(100, held=0))

    async with anyio.create_task_group() as tasks:
        for _ in range(500):
            tasks.start_soon(write)
        await anyio.wait_all_tasks_blocked()
        stream.answer.set()
        for _ in range(5):
            await anyio.lowlevel.checkpoint()
        assert (len(served), stream.calls) == (500, 1)


async def test_another_writer_asks_when_the_one_that_asked_is_cancelled():
    stream = SlowStream()
    room = Room(stream.info)
    async with anyio.create_task_group() as second:
        async with anyio.create_task_group() as first:
            for tasks in (first, second):
                tasks.start_soon(lambda: room.take(100, held=0))
                await anyio.wait_all_tasks_blocked()
            first.cancel_scope.cancel()
        stream.answer.set()
    assert stream.calls == 2
