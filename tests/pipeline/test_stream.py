"""The broker's primitives, against a real one."""

import secrets
from contextlib import asynccontextmanager

import pytest

from headrace.pipeline.broker.access import Access
from headrace.pipeline.broker.lanes import TenantLanes
from headrace.pipeline.broker.layout import Storage, Streams
from headrace.pipeline.broker.link import connect
from headrace.pipeline.broker.stream import Conflict, Follower, Stream
from headrace.schemas.subjects import Subjects


@asynccontextmanager
async def a_log(url):
    subjects = Subjects(f"t{secrets.token_hex(4)}")
    async with connect(Access(url), subjects, name="test") as link:
        streams = Streams(link)
        await streams.create(Storage(2**26, 3600, 3600, 1), replace=False)
        yield streams.tokens, subjects.stored("tokens", "t", "i")


async def test_an_append_is_fenced_and_safe_to_repeat(broker_url):
    async with a_log(broker_url) as (log, subject):
        first = await log.append(subject, b"one", after=0)
        assert await log.append(subject, b"one", after=0) == first
        await log.append(subject, b"successor", after=first)
        with pytest.raises(Conflict) as fenced:
            await log.append(subject, b"zombie", after=first)
        assert fenced.value.tail.data == b"successor"
        assert [stored.data async for stored in log.read(subject)] == [b"one", b"successor"]


async def test_a_long_log_is_read_whole_from_among_others(broker_url):
    async with a_log(broker_url) as (log, subject):
        for number in range(100):
            await log.add(subject, b"%d" % number)
            await log.add(subject + "x", b"other")
        assert [int(stored.data) async for stored in log.read(subject)] == list(range(100))


@pytest.mark.parametrize("missed", [{0}, {2, 3}, {5}])
async def test_a_follower_reads_back_what_it_did_not_hear(broker_url, missed):
    async with a_log(broker_url) as (log, subject):
        follower, got = Follower(log, subject), []

        async def hear_some(message):
            if int(message.data) not in missed:
                await follower.hear(message)

        async with log.link.subscribe(subject.replace(".log.", "."), hear_some):
            assert await follower.more() == []
            for number in range(6):
                await log.add(subject, b"%d" % number)
            while len(got) < 6:
                got += await follower.more()
        assert [int(stored.data) for stored in got] == list(range(6))


async def test_a_message_that_is_too_large_with_its_headers_does_not_close_the_link(broker_url):
    async with a_log(broker_url) as (log, subject):
        with pytest.raises(ValueError, match="over the broker's limit"):
            await log.append(subject, bytes(log.link.max_payload), after=0)
        assert await log.get_parts(subject, await log.put_parts(subject, bytes(3 * 2**20))) == bytes(3 * 2**20)


async def test_a_deep_stream_is_listed_only_after_a_missed_announcement(broker_url, monkeypatch):
    for name in ("_SHALLOW_MESSAGES", "_DEEP_LISTING_INTERVAL_S", "_REMEMBERED_S"):
        monkeypatch.setattr(TenantLanes, name, 0)
    async with a_log(broker_url) as (log, _):
        requests, listings = Stream(log.link, "requests"), []
        lanes, counts = TenantLanes(requests, "requests", print), Stream.counts
        monkeypatch.setattr(Stream, "counts", lambda self, wanted: listings.append(self.link) or counts(self, wanted))

        async def store(tenant, *, heard):
            subject = log.link.subjects.request(tenant, "id")
            seq = await requests.add(subject, b"")
            return lanes.hear(subject, seq) if heard else None

        async def tenants():
            await lanes.survey()
            return "".join(sorted(lane.subject.split(".")[2] for lane in await lanes.survey())), len(listings)

        await store("a", heard=False)
        assert await tenants() == ("a", 1)
        served = await store("b", heard=True)
        assert await tenants() == ("ab", 1)
        await requests.delete(2)
        assert await lanes.left_in(served) is None
        assert await tenants() == ("a", 1)
        await store("c", heard=False)
        assert await tenants() == ("ac", 2)
        await store("d", heard=False)
        await store("e", heard=True)
        assert await tenants() == ("acde", 3)
        assert log.link not in listings
