"""The Python client against real stages, on a broker that has an operator and a tenant with few rights."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Literal

import anyio
import pytest
from pydantic import BaseModel, Field, field_validator

import headrace
from headrace import Client, Content, Done, SyncClient
from headrace.pipeline.broker import replay
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.broker.reader import ClientReader
from headrace.pipeline.client import calls
from headrace.pipeline.client.operator import Operator
from headrace.schemas.results import Message
from support.broker import Broker, any_port
from support.cluster import Cluster
from support.faults import paced_model
from support.proxy import relay_to
from support.wire import PATIENCE_S, eventually, wire_to

READS = [f"$JS.API.CONSUMER.CREATE.LLM_{log.upper()}.*.llm.log.{log}.acme.*" for log in ("out", "results", "parts")]
ACME = {
    "publish": ["llm.requests.acme.*", "llm.cancel.acme.*", "llm.control.check.acme", *READS],
    "subscribe": ["llm.out.acme.*", "llm.results.acme.*", "_INBOX_acme.>"],
}
USERS = [{"user": "operator", "password": "o"}, {"user": "acme", "password": "a", "permissions": ACME}]
# No worker of this cluster has a rank, so a pinned request stays open.
PINNED = {"prompt": "wait", "data_parallel_rank": 0}


def letters(count, **fields):
    return {"prompt": "go", "max_tokens": count, "temperature": 0, **fields}


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Content))


async def all_of(events):
    return [event async for event in events]


def as_user(url, user):
    return url.replace("//", f"//{user}:{user[0]}@")


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("broker"), {"authorization": {"users": USERS}}) as broker:
        yield broker


@pytest.fixture(scope="module")
def cluster(broker, tiny_model):
    with Cluster(as_user(broker.url, "operator"), tiny_model, prefix="llm", load_model=paced_model) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture
async def client(cluster):
    async with Client(cluster.url) as client:
        yield client


@pytest.fixture
def consumers(monkeypatch):
    """The subject of each consumer that a client creates."""
    created, create = [], replay.Replay._create

    async def count(self, *arguments):
        created.append(self._subject)
        return await create(self, *arguments)

    monkeypatch.setattr(replay.Replay, "_create", count)
    return created


@pytest.fixture
def never_quiet(monkeypatch):
    """So that a test passes by the path it is about, and not by the last resort."""
    monkeypatch.setattr("headrace.pipeline.broker.reader.ClientReader._FIRST_IDLE_S", 3600)


async def test_a_new_request_is_heard_live_with_no_consumer(client, consumers, never_quiet):
    events = await all_of((await client.submit(letters(20))).events())
    result = await client.ask(letters(20))
    assert consumers == []
    assert [event.seq for event in events] == list(range(len(events)))
    assert (type(events[0]), type(events[-1])) == (headrace.Accepted, Done)
    assert text_of(events) == result.message.content
    assert len(result.message.content) == 20


async def test_another_client_attaches_from_the_start_or_after_any_event(cluster, client, never_quiet):
    handle = await client.submit(letters(30))
    async with Client(cluster.url) as other:
        events = await all_of(other.attach(handle.id).events())
        assert events == await all_of(handle.events())
        assert await all_of(other.attach(handle.id).events(after=1)) == events[2:]
        assert await all_of(other.attach(handle.id).events(after=events[-1].seq)) == []
        assert await other.attach(handle.id).result() == await handle.result()


async def test_an_id_sent_again_replays_and_another_body_under_it_is_noticed(client, never_quiet):
    first = await client.ask(letters(5), id="again")
    assert await client.ask(letters(5), id="again") == first
    other = await client.submit(letters(6), id="again")
    with pytest.raises(headrace.IdReused):
        await all_of(other.events())
    with pytest.raises(headrace.IdReused):
        await other.result()


async def test_a_wrong_claim_of_freshness_costs_only_a_quiet_spell(client, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.broker.reader.ClientReader._FIRST_IDLE_S", 0.01)
    first = await client.ask(letters(5), id="stale")
    assert await (await client.submit(letters(5), id="stale", fresh=True)).result() == first


async def test_a_reader_makes_no_consumer_while_its_request_is_quiet(client, monkeypatch, consumers):
    monkeypatch.setattr(ClientReader, "_FIRST_IDLE_S", 0.01)
    looks, look = [], replay.Replay.is_up_to_date
    monkeypatch.setattr(replay.Replay, "is_up_to_date", lambda self: looks.append(self) or look(self))
    handle = await client.submit(PINNED)

    async def has_looked_twice():
        return len(looks) > 2

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(handle.result)
        await eventually(has_looked_twice, "the reader to be idle")
        tasks.cancel_scope.cancel()
    assert consumers == []
    await handle.cancel()


async def test_a_gap_in_the_live_events_is_filled_from_the_record(client, cluster, monkeypatch, never_quiet):
    hear, lost = ClientReader.hear, []

    def lose_some(self, subject, reply, data, headers):
        if subject.startswith(b"llm.out.") and (seq := json.loads(data)["seq"]) in (0, 2):
            lost.append(seq)
        else:
            hear(self, subject, reply, data, headers)

    monkeypatch.setattr(ClientReader, "hear", lose_some)
    handle = await client.submit(letters(60))
    events = await all_of(handle.events())
    assert lost == [0, 2]
    assert [event.seq for event in events] == list(range(len(events)))
    assert text_of(events) == (await handle.result()).message.content


async def test_an_ending_that_came_while_cut_off_is_read_after_the_reconnect(broker, client, never_quiet):
    async with relay_to(broker.url) as relay, Client(as_user(relay.url, "operator")) as far:
        handle, events = await far.submit(letters(60)), []
        async for event in handle.events():
            events.append(event)
            if event.seq == 1:
                relay.cut()
                await client.attach(handle.id).result()
                relay.mend()
    assert events == await all_of(client.attach(handle.id).events())


async def test_a_submit_outlasts_a_short_outage_and_gives_up_on_a_long_one(broker, cluster):
    async with relay_to(broker.url) as relay, Client(as_user(relay.url, "operator"), patience_s=1) as far:
        relay.cut()
        with pytest.raises(headrace.NoCluster, match="no answer came") as raised:
            await far.submit(letters(3))
        assert ":o@" not in str(raised.value)
        relay.mend()
        far._patience_s = 30
        assert (await far.ask(letters(3))).usage.completion_tokens == 3


async def test_cancel_and_timeout(client):
    handle = await client.submit(PINNED)
    with pytest.raises(TimeoutError):
        await handle.result(timeout=0.05)
    await handle.cancel()
    assert (await handle.result()).finish_reason == "cancelled"


async def test_errors_are_typed(client):
    with pytest.raises(headrace.InvalidRequest, match="max_tokens") as raised:
        await client.ask({"prompt": "x", "max_token": 3})
    assert (raised.value.code, raised.value.param, raised.value.retryable) == ("invalid_request", "max_token", False)
    with pytest.raises(headrace.RequestFailed) as raised:
        await client.ask(PINNED | {"timeout_s": 0.01})
    assert (type(raised.value), raised.value.code, raised.value.retryable) == (headrace.RequestFailed, "timeout", True)
    handle = await client.submit(b"not JSON")
    assert [type(event) for event in await all_of(handle.events())] == [headrace.Error]
    assert (await handle.result(check=False)).error.code == "invalid_request"


@pytest.mark.parametrize(
    ("body", "id", "code", "param"),
    [
        ({"prompt": "x"}, "a.b", "invalid_request", "id"),
        ({"prompt": "x"}, ">", "invalid_request", "id"),
        ({"prompt": "x"}, "a\n", "invalid_request", "id"),
        ({"prompt": "x"}, "", "invalid_request", "id"),
        ({"prompt": {1, 2}}, None, "invalid_request", None),
        ("Hello", None, "invalid_request", None),
        ({"prompt": "half \ud83d"}, None, "invalid_request", "prompt"),
        (b" " * 2**20, None, "too_large", None),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_what_cannot_be_sent_is_refused_and_the_connection_lives(client, body, id, code, param):
    with pytest.raises(headrace.InvalidRequest) as raised:
        await client.ask(body, id=id)
    assert (raised.value.code, raised.value.param) == (code, param)
    assert await client.world_size() == 1


def test_the_tenant_comes_from_the_commands_variable_unless_it_is_given(monkeypatch):
    monkeypatch.setenv("HEADRACE_TENANT", "acme")
    assert [Client().tenant, SyncClient().tenant, SyncClient(tenant="bolt").tenant] == ["acme", "acme", "bolt"]
    with pytest.raises(headrace.InvalidRequest, match="tenant"):
        Client(tenant="")


class Paint(BaseModel):
    colour: Literal["teal", "plum"]
    name: str = Field(max_length=5)


class FussyPaint(Paint):
    @field_validator("name")
    @classmethod
    def refuse(cls, name):
        raise ValueError("no name will do")


async def test_a_model_goes_in_and_an_instance_comes_out(client):
    assert (await client.parse(letters(200), Paint)).colour in ("teal", "plum")
    with pytest.raises(headrace.NotParsed, match="`length`"):
        await client.parse(letters(2), Paint)
    with pytest.raises(headrace.NotParsed, match=r"FussyPaint\.name") as raised:
        await client.parse(letters(200), FussyPaint)
    assert raised.value.result.finish_reason == "stop"
    with pytest.raises(headrace.InvalidRequest, match="must be a mapping"):
        await client.parse("Paint it.", Paint)


async def test_a_results_message_goes_into_the_next_request(client):
    question = {"role": "user", "content": "Hi"}
    message = (await client.ask({"messages": [question], "max_tokens": 4})).message
    assert (await client.check({"messages": [question, message, question]})).ok


async def test_a_traceparent_is_passed_on_and_a_malformed_one_is_not(client):
    good = f"00-{'a' * 32}-{'b' * 16}-01"
    for given, stored in ((good, good), ("x\r\nNats-Rollup: all", None)):
        handle = await client.submit(letters(1), traceparent=given)
        await handle.result()
        last = await Streams(client._connection).results.last(f"llm.log.results.default.{handle.id}")
        assert last.header("traceparent") == stored


async def test_a_long_record_is_read_in_pages_and_one_with_its_start_gone_says_so(client, consumers):
    out, subject = Streams(client._connection).out, "llm.log.out.default.long"
    events = [Content(id="long", seq=seq, text=str(seq)) for seq in range(300)]
    events.append(Done(id="long", seq=300, finish_reason="stop", usage=headrace.Usage()))
    seqs = [await out.add(subject, event.encode()) for event in events]
    assert await all_of(client.attach("long").events()) == events
    assert len(consumers) == 3
    await out.purge(subject, before=seqs[5])
    assert await all_of(client.attach("long").events(after=4)) == events[5:]
    with pytest.raises(headrace.EventsExpired):
        await all_of(client.attach("long").events())


@pytest.fixture
async def acme(broker, cluster):
    async with Client(as_user(broker.url, "acme"), tenant="acme", inbox_prefix="_INBOX_acme") as client:
        yield client


async def test_a_tenant_with_the_documented_rights_can_do_all_that_is_its_own(acme):
    handle = await acme.submit(letters(10))
    events = await all_of(handle.events())
    assert await all_of(acme.attach(handle.id).events()) == events
    async with aclosing(acme.follow(replay=True)) as following:
        assert [await anext(following) for _ in events] == events
    waiting = await acme.submit(PINNED)
    await waiting.cancel()
    assert (await acme.attach(waiting.id).result()).finish_reason == "cancelled"
    assert (await acme.check(letters(1))).ok
    assert acme._connection.last_error is None


async def test_a_message_stored_in_parts_is_joined(acme, client):
    streams, message = Streams(client._connection), Message(content="é" * 700_000)
    small = await client.ask(letters(1))
    parts = await streams.parts.put_parts("llm.log.parts.acme.big", message.encode())
    big = small.model_copy(update={"tenant": "acme", "id": "big", "message": None, "message_parts": parts})
    await streams.results.add("llm.log.results.acme.big", big.encode())
    assert (await acme.attach("big").result()).message == message


async def test_a_tenant_is_told_that_anothers_requests_are_not_its_own(acme, monkeypatch):
    connection, request = acme._connection, acme._connection.request
    monkeypatch.setattr(connection, "request", lambda *args, **options: request(*args, **options | {"timeout": 0.2}))
    other = Client._over(connection, "default")
    for attempt in (
        lambda: other.submit(letters(1)),
        other.attach("again").cancel,
        other.attach("again").result,
        lambda: anext(other.attach("again").events()),
        lambda: anext(other.follow()),
    ):
        with pytest.raises(headrace.NotPermitted):
            await attempt()


async def test_no_cluster_is_said_clearly(cluster, monkeypatch):
    monkeypatch.setattr(calls, "_NO_RESPONDERS_S", 0.1)
    with pytest.raises(headrace.NoCluster, match="cannot connect"):
        await Client(f"nats://127.0.0.1:{any_port()}").__aenter__()
    async with Client(cluster.url, prefix="absent") as client:
        for attempt in (lambda: client.submit(letters(1)), client.attach("x").result):
            with pytest.raises(headrace.NoCluster, match="no deployment under the prefix absent"):
                await attempt()
        with pytest.raises(headrace.NoCluster, match="no stage is running"):
            await client.status()
    with pytest.raises(headrace.NoCluster, match="closed"):
        await client.submit(letters(1))


async def test_readers_leave_no_subscription_behind(client, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.client.handle._EARLY_LISTENING_S", 0.05)
    subscriptions = client._connection._client._subs
    before = len(subscriptions)
    unread, abandoned = await client.submit(letters(1)), await client.submit(letters(40))
    async for _ in abandoned.events():
        break
    await client.attach(unread.id).result()

    async def is_back():
        return len(subscriptions) == before

    await eventually(is_back, "the subscriptions to end")


def test_the_blocking_client_does_the_same_from_many_threads(cluster):
    with SyncClient(cluster.url, tenant="blocking") as client:
        handle = client.submit(letters(10))
        events = list(handle.events())
        assert text_of(events) == client.attach(handle.id).result().message.content
        following, results = client.follow(replay=True), client.follow_results(replay=True)
        assert [next(following) for _ in events] == events
        assert next(results).id == handle.id
        with ThreadPoolExecutor(4) as threads:
            counts = threads.map(lambda count: client.ask(letters(count)).usage.completion_tokens, range(1, 9))
            assert list(counts) == list(range(1, 9))
        assert isinstance(client.parse(letters(200), Paint), Paint)
        waiting = client.submit(PINNED)
        with pytest.raises(TimeoutError):
            waiting.result(timeout=0.01)
        waiting.cancel()
        assert waiting.result().finish_reason == "cancelled"
        assert not client.check({}).ok
        assert client.status().topology.world_size == client.world_size(include_dp=False) == 1
    following.close()
    with pytest.raises(headrace.HeadraceError, match="not open"):
        handle.result()


def test_closing_the_blocking_client_frees_a_thread_that_waits(cluster):
    with ThreadPoolExecutor(1) as threads:
        with SyncClient(cluster.url) as client:
            waiting = threads.submit(client.attach("never").result)
            time.sleep(0.05)
        assert isinstance(waiting.exception(30), headrace.HeadraceError)


async def test_a_stream_and_a_follower_ride_out_a_killed_broker(broker, cluster, consumers, never_quiet):
    async with Client(cluster.url, tenant="storm") as client, wire_to(cluster) as wire:
        await wire.ask(letters(1), tenant="storm")  # From before the follower, which must not give it.
        followed, streamed = [], []

        async def follow():
            async with aclosing(client.follow()) as following:
                while not (followed and isinstance(followed[-1], Done)):
                    followed.append(await anext(following))

        async def is_following():
            return consumers and await client.world_size()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(follow)
            await eventually(is_following, "the follower")
            handle = await client.submit(letters(200))
            async for event in handle.events():
                streamed.append(event)
                if event.seq == 2:
                    broker.kill()
                    broker.start()
        stored = (await wire.answer(handle.id, "storm")).events
    assert [json.loads(event.encode()) for event in streamed] == stored
    assert followed == streamed
    assert len(text_of(streamed)) == 200


async def test_no_reader_waits_for_ever_on_a_broker_that_came_back_empty(broker, client, monkeypatch, never_quiet):
    monkeypatch.setattr("headrace.pipeline.client.handle._REPLICA_LAG_S", 0)
    async with relay_to(broker.url) as relay, Client(as_user(relay.url, "operator"), tenant="lost") as far:
        awaited = await far.submit(letters(5), id="awaited")
        await far.attach("awaited").result()
        await Streams(client._connection).out.add("llm.log.out.lost.streamed", Content(text="a").encode())
        events = far.attach("streamed").events()
        assert (await anext(events)).text == "a"
        relay.cut()
        await Operator(client._connection, "lost").purge()
        relay.mend()
        with anyio.fail_after(PATIENCE_S):
            with pytest.raises(headrace.EventsExpired, match="came back without"):
                await anext(events)
            assert (await awaited.result()).usage.completion_tokens == 5
