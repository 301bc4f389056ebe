"""A broker that cannot write is noticed, and a write that it refused is stored once it can."""

import sys

import anyio
import pytest

from headrace.pipeline.storage.write_probe import WriteProbe
from support.broker import Broker
from support.streams import streams_on
from support.wire import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's writes")
async def test_a_full_disk_is_reported_and_the_advice_ends_it(tmp_path):
    with Broker(tmp_path) as broker:
        async with streams_on(broker.url) as streams, anyio.create_task_group() as tasks:
            probe, subject = WriteProbe(streams), streams.tokens.subject("t", "a")
            first = await streams.tokens.append(subject, b"before", after=0)
            assert await probe.check() is None
            with broker.full_disk():
                tasks.start_soon(lambda: streams.tokens.append(subject, b"during", after=first))
                assert "free some space and restart nats-server" in await probe.check()
            broker.kill()
            broker.start()

            async def stored():
                return [each.data async for each in streams.tokens.read(subject)][1:]

            assert await eventually(stored, "the write to be repeated") == [b"during"]
            assert await probe.check() is None
            assert (await streams.jobs.info())["state"]["messages"] == 0
