"""A pager makes few consumers, and still misses no message."""

import pytest

from headrace.pipeline.broker.pager import Pager
from support.streams import streams_on


@pytest.fixture
async def log(broker_url):
    async with streams_on(broker_url) as streams:
        yield streams.tokens


async def add(log, *ids):
    return [await log.add(log.subject("t", id), b"x") for id in ids]


async def read_on(pager, log, after):
    seqs, last_seq = [], (await log.info())["state"]["last_seq"]
    while after < last_seq:
        seqs += [stored.seq for stored in await pager.page(after, last_seq)]
        after = seqs[-1] if seqs else after
    return seqs


async def consumers_of(log):
    return (await log.connection.api(f"CONSUMER.NAMES.{log.name}"))["consumers"]


async def test_one_consumer_reads_a_growing_stream_while_its_start_is_deleted(log):
    pager, after, names = Pager(log, headers_only=False), 0, set()
    for _ in range(5):
        seqs = await add(log, "a", "b", "c")
        assert await read_on(pager, log, after) == seqs
        await log.delete_all(seqs)
        after = seqs[-1]
        names.update(await consumers_of(log))
    assert len(names) == 1
    await pager.close()
    assert not await consumers_of(log)


@pytest.mark.parametrize("purged", ["read", "next", "later"])
async def test_no_message_is_skipped_after_a_purge(log, purged):
    pager = Pager(log, headers_only=False)
    assert await add(log, "first", "read") == await read_on(pager, log, 0)
    ids = ["next", "a", "later", "b"]
    kept = [seq for id, seq in zip(ids, await add(log, *ids), strict=True) if id != purged]
    await log.purge(log.subject("t", purged))
    kept += await add(log, "after")
    assert await read_on(pager, log, 2) == kept


async def test_the_consumer_is_kept_past_messages_that_were_deleted_unread(log):
    pager = Pager(log, headers_only=False)
    assert await add(log, "a") == await read_on(pager, log, 0)
    names = await consumers_of(log)
    await log.delete_all(await add(log, "retry"))
    assert await pager.page(1, 2) == []
    *deleted, kept = await add(log, "retry", "b")
    await log.delete_all(deleted)
    assert await read_on(pager, log, 2) == [kept]
    assert await consumers_of(log) == names


async def test_it_goes_back_when_asked_and_replaces_a_lost_consumer(log):
    pager = Pager(log, headers_only=True)
    seqs = await add(log, "a", "b")
    assert await read_on(pager, log, 0) == await read_on(pager, log, 0) == seqs
    (name,) = await consumers_of(log)
    await log.connection.api(f"CONSUMER.DELETE.{log.name}.{name}")
    assert await add(log, "c") == await read_on(pager, log, seqs[-1])
