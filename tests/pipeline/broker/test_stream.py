"""The broker's primitives, against a real one."""

import secrets
from contextlib import asynccontextmanager

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.aio.client import Client

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import ApiError, connect
from headrace.pipeline.broker.ephemeral import PullConsumer
from headrace.pipeline.broker.layout import Storage, Streams
from headrace.pipeline.broker.nats_client import NatsClient
from headrace.pipeline.broker.partitions import TenantPartitions
from headrace.pipeline.broker.reader import WorkerReader
from headrace.pipeline.broker.replay import Replay
from headrace.pipeline.broker.stream import Conflict, Stream
from headrace.pipeline.broker.wakeup import RingBuffer, Wakeup
from headrace.schemas.errors import SetupError
from headrace.schemas.subjects import Subjects


@asynccontextmanager
async def a_log(url):
    subjects = Subjects(f"t{secrets.token_hex(4)}")
    async with connect(Auth(url), subjects, name="test") as connection:
        streams = Streams(connection)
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


async def test_streams_are_created_once_the_cluster_knows_enough_servers(broker_url, monkeypatch):
    api, refusals = Stream.api, [ApiError(10005, "no suitable peers for placement")]

    async def refuse_at_first(self, verb, *args, **options):
        if verb == "CREATE" and refusals:
            raise refusals.pop()
        return await api(self, verb, *args, **options)

    monkeypatch.setattr(Stream, "api", refuse_at_first)
    async with a_log(broker_url) as (log, subject):
        assert await log.add(subject, b"stored") == 1
    assert not refusals


async def test_a_long_log_is_read_whole_from_among_others(broker_url):
    async with a_log(broker_url) as (log, subject):
        for number in range(100):
            await log.add(subject, b"%d" % number)
            await log.add(subject + "x", b"other")
        assert [int(stored.data) async for stored in log.read(subject)] == list(range(100))


@pytest.mark.parametrize(("stored", "limit", "consumers"), [(5, 4096, 0), (60, 50, 0), (60, 4096, 1), (400, 300, 1)])
async def test_a_page_needs_a_consumer_only_if_it_is_long(broker_url, monkeypatch, stored, limit, consumers):
    made, make = [], PullConsumer.create
    monkeypatch.setattr(PullConsumer, "create", lambda *args, **named: made.append(1) or make(*args, **named))
    async with a_log(broker_url) as (log, subject):
        seqs = [await log.add(subject, b"x") for _ in range(stored)]
        assert [each.seq for each in await log.page(subject, 0, limit=limit)] == seqs[:limit]
    assert len(made) == consumers


@pytest.mark.parametrize("missed", [{0}, {2, 3}, {5}])
async def test_a_reader_reads_from_storage_what_it_missed_live(broker_url, missed):
    async with a_log(broker_url) as (log, subject):
        reader, got = WorkerReader(log, subject), []

        def receive_some(subject, reply, data, headers):
            if int(data) not in missed:
                reader.hear(subject, reply, data, headers)

        async with log.connection.listen_raw(subject.replace(".log.", "."), receive_some):
            assert await reader.read() == []
            for number in range(6):
                await log.add(subject, b"%d" % number)
            while len(got) < 6:
                got += await reader.read()
        assert [int(stored.data) for stored in got] == list(range(6))


@pytest.fixture
def _little_room(monkeypatch):
    monkeypatch.setattr("headrace.pipeline.broker.connection._MOST_UNREAD_BYTES", 10_000)


def numbered(number):
    return b"%4000d" % number


@pytest.mark.usefixtures("_little_room")
async def test_a_reader_that_lags_holds_only_its_share_and_misses_nothing(broker_url):
    async with a_log(broker_url) as (log, subject):
        reader, batches = WorkerReader(log, subject), []
        async with log.connection.listen_raw(subject.replace(".log.", "."), reader.hear):
            for number in range(50):
                await log.add(subject, numbered(number))
                assert len(reader.buffer.messages) <= 3
            batches.append(await reader.read())
            while reader.is_behind:
                batches.append(await reader.read())
    assert [int(stored.data) for batch in batches for stored in batch] == list(range(50))
    assert max(map(len, batches)) <= 6


@pytest.mark.usefixtures("_little_room")
async def test_a_replay_holds_only_its_share_and_misses_nothing(broker_url, monkeypatch):
    held, put = [], RingBuffer.put
    monkeypatch.setattr(RingBuffer, "put", lambda self, message: (put(self, message), held.append(len(self.messages))))
    async with a_log(broker_url) as (log, subject):
        for number in range(40):
            await log.add(subject, numbered(number))
        assert [int(each.data) async for each in Replay(log.connection, "tokens", subject).read()] == list(range(40))
    assert max(held) <= 3


async def test_a_reader_searches_the_stream_only_at_a_gap(broker_url, monkeypatch):
    monkeypatch.setattr(WorkerReader, "_IDLE_S", 0.01)
    async with a_log(broker_url) as (log, subject):
        reader, searches, search = WorkerReader(log, subject), [], Stream.next
        monkeypatch.setattr(Stream, "next", lambda *args: searches.append(args[2]) or search(*args))
        await log.add(subject, b"missed")
        async with log.connection.listen_raw(subject.replace(".log.", "."), reader.hear):
            for _ in range(20):
                await log.add(subject, b"live")
            assert [stored.seq for stored in await reader.read()] == list(range(1, 22))
            assert await reader.read() == []
        assert reader.last.seq == 21
        assert searches == [0, 1]


@given(st.lists(st.tuples(st.from_regex(r" ?[!-9;-~]+ ?", fullmatch=True), st.binary(max_size=12))))
def test_headers_are_read_as_the_library_reads_them(headers):
    raw = b"".join(name.encode() + b":" + value.replace(b"\r\n", b"") + b"\r\n" for name, value in headers)
    assert NatsClient._parse_header_lines(raw) == Client._parse_header_lines(raw)


async def test_a_wakeup_keeps_each_waits_own_limit():
    wakeup = Wakeup()
    for earlier_s, limit_s in [(3600, 0.02), (0.01, 0.05)]:
        waiting = wakeup.wait(earlier_s)
        wakeup.notify()
        assert waiting.done()
        started = anyio.current_time()
        await wakeup.wait(limit_s)
        assert anyio.current_time() - started > limit_s - 0.002


async def test_a_message_that_is_too_large_with_its_headers_does_not_close_the_connection(broker_url):
    async with a_log(broker_url) as (log, subject):
        with pytest.raises(ValueError, match="over the broker's limit"):
            await log.append(subject, bytes(log.connection.max_payload), after=0)
        assert await log.get_parts(subject, await log.put_parts(subject, bytes(3 * 2**20))) == bytes(3 * 2**20)


async def test_a_deep_stream_is_listed_only_after_a_missed_notification(broker_url, monkeypatch):
    for name in ("_SHALLOW_MESSAGES", "_DEEP_LISTING_INTERVAL_S", "_REMEMBERED_S"):
        monkeypatch.setattr(TenantPartitions, name, 0)
    async with a_log(broker_url) as (log, _):
        requests, listings = Stream(log.connection, "requests"), []
        partitions, counts = TenantPartitions(requests), Stream.counts
        monkeypatch.setattr(
            Stream, "counts", lambda self, wanted, **_: listings.append(self.connection) or counts(self, wanted)
        )

        async def store(tenant, *, notified):
            subject = requests.subject(tenant, "id")
            seq = await requests.add(subject, b"")
            return partitions.on_notification(subject, seq) if notified else None

        async def tenants():
            await partitions.scan()
            return "".join(sorted(each.subject.split(".")[2] for each in await partitions.scan())), len(listings)

        await store("a", notified=False)
        assert await tenants() == ("a", 1)
        served = await store("b", notified=True)
        assert await tenants() == ("ab", 1)
        await requests.delete(2)
        assert await partitions.first_message(served) is None
        partitions.note_idle(served)
        assert await tenants() == ("a", 1)
        await store("c", notified=False)
        assert await tenants() == ("ac", 2)
        await store("d", notified=False)
        await store("e", notified=True)
        assert await tenants() == ("acde", 3)
        assert log.connection not in listings


async def test_a_stage_that_loses_the_race_to_create_a_stream_goes_on(broker_url, monkeypatch):
    api = Stream.api

    async def created_by_another(stream, action, *args, **options):
        answer = await api(stream, action, *args, **options)
        if action == "CREATE":  # The broker says this only if the two requests meet within microseconds.
            raise ApiError(10065, "subjects overlap")
        return answer

    monkeypatch.setattr(Stream, "api", created_by_another)
    async with a_log(broker_url) as (log, subject):
        assert await log.append(subject, b"one", after=0) == 1


async def test_subjects_that_a_foreign_stream_holds_are_reported(broker_url):
    subjects = Subjects(f"t{secrets.token_hex(4)}")
    async with connect(Auth(broker_url), subjects, name="test") as connection:
        name = f"OTHER_{secrets.token_hex(4)}"
        await connection.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [subjects.stored("tokens", ">")]})
        with pytest.raises(SetupError, match="subjects overlap"):
            await Streams(connection).create(Storage(2**26, 3600, 3600, 1), replace=False)
