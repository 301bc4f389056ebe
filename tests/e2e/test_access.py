"""Every way of proving who we are, against a real broker; and tenants under examples/permissions.conf."""

import json
import re
import secrets
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import anyio
import nats
import pytest

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import KINDS
from headrace.pipeline.client import Client, NoCluster, NotPermitted
from headrace.pipeline.config.settings import BrokerSettings, flag
from headrace.schemas.errors import SetupError
from headrace.schemas.subjects import Subjects
from support import ROOT, credentials, faults
from support.broker import Broker, wait_until
from support.cluster import STAGES, Cluster
from support.credentials import new_key
from support.http import COMPLETIONS, plain
from support.wire import eventually, wire_to

SHORT = {"prompt": "hello", "max_tokens": 5}
LONG = {"prompt": "on and on", "max_tokens": 2000}
LOCKS = [credentials.password, credentials.token, credentials.nkey, credentials.creds, credentials.tls]


def client_options(settings):
    return {name.removeprefix("nats_").replace("creds", "credentials"): value for name, value in settings.items()}


async def refusal(auth):
    with pytest.raises(SetupError) as refused:
        async with connect(auth, Subjects(), name="test", wait_s=1):
            pass
    return str(refused.value)


@pytest.mark.parametrize("make_lock", LOCKS)
async def test_every_stage_and_client_gets_in_and_tells_no_secret(make_lock, tiny_model, tmp_path, capfd, caplog):
    lock, log = make_lock(tmp_path), tmp_path / "stages.log"
    caplog.set_level("DEBUG")
    settings = lock.settings | {"log_level": "debug", "load_model": faults.instant_model}
    with (
        Broker(tmp_path / "broker", lock.config) as broker,
        Cluster(lock.url(broker), tiny_model, **settings) as cluster,
    ):
        stages = [cluster.launch(name, prepare=credentials.logging_to(log)) for name in (*STAGES, "gateway")]
        told = [stage.wait_ready().ready_line for stage in stages]
        async with Client(cluster.url, prefix=cluster.prefix, **client_options(lock.settings)) as client:
            assert (await client.ask(SHORT)).finish_reason == "length"
            broker.kill()
            broker.start()
            wait_until(lambda: log.read_text().count("reconnected") == len(stages), "the stages to get in again")
            status = await client.status()
        assert len(status.workers) == len(stages)
        async with plain(stages[-1]) as http:
            told += [(await http.get(path)).text for path in ("/health", "/metrics", "/v1/models")]
            assert (await http.post(COMPLETIONS, json=SHORT)).status_code == 200
        flags = [part for name, value in lock.settings.items() for part in (flag(name), value)]
        flags += ["--nats-url", cluster.url, "--prefix", cluster.prefix]
        shown = await anyio.run_process([sys.executable, "-P", "-m", "headrace", "status", *flags])

    told += [
        status.model_dump_json(),
        (shown.stdout + shown.stderr).decode(),
        log.read_text(),
        caplog.text,
        *capfd.readouterr(),
    ]
    settings = BrokerSettings(nats_url=cluster.url, **lock.settings)
    assert lock.secret not in "".join([*told, repr(settings), repr(settings.auth)])


@pytest.mark.parametrize("make_lock", LOCKS)
async def test_the_wrong_key_is_refused_without_being_quoted(make_lock, tmp_path):
    (tmp_path / "other").mkdir()
    lock, wrong = make_lock(tmp_path), make_lock(tmp_path / "other")
    with Broker(tmp_path / "broker", lock.config) as broker:
        with pytest.raises(NoCluster, match=r"credentials were refused|certificate was not accepted") as refused:
            async with Client(wrong.url(broker), **client_options(wrong.settings)):
                pass
        assert broker.url in str(refused.value)
        assert wrong.secret not in str(refused.value)


async def test_tls_is_never_given_up(tmp_path):
    lock = credentials.tls(tmp_path)
    with Broker(tmp_path / "clear") as clear, Broker(tmp_path / "strict", lock.config) as strict:
        auth = BrokerSettings(nats_url=strict.url, **lock.settings).auth
        assert "does not offer TLS" in await refusal(replace(auth, url=clear.url))
        assert "does not offer TLS" in await refusal(Auth(clear.url.replace("nats:", "tls:")))
        assert "TLS" in await refusal(replace(auth, tls_cert=None, tls_key=None))
        assert "TLS" in await refusal(replace(auth, url=strict.url.replace("127.0.0.1", "localhost")))


async def test_a_renewed_creds_file_is_used_at_the_next_connection(tmp_path):
    with Broker(tmp_path / "broker", credentials.creds(tmp_path).config) as broker:
        async with connect(Auth(broker.url, tmp_path / "user.creds"), Subjects(), name="test") as connection:
            broker.kill()
            old = (tmp_path / "broker" / "nats.conf").read_text().splitlines()[:2]
            new = [f"{name}: {json.dumps(value)}" for name, value in credentials.creds(tmp_path).config.items()]
            (tmp_path / "broker" / "nats.conf").write_text("\n".join(old + new))
            broker.start()

            async def is_back():
                return connection.reconnects

            assert await eventually(is_back, "the new credentials to be used") == 1


SEED = new_key().seed.decode()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"nats_creds": "seed"}, "--nats-creds does not hold a user's JWT"),
        ({"nats_nkey": "cut"}, "--nats-nkey does not hold a user's nkey seed"),
        ({"nats_nkey": "absent"}, "cannot read absent"),
        ({"nats_nkey": SEED}, "give the name of its file"),
        ({"nats_nkey": "seed", "nats_creds": "seed"}, "not both"),
        ({"nats_tls_key": "seed"}, "needs --nats-tls-cert"),
        ({"nats_tls_ca": "seed"}, "not PEM"),
        ({"nats_tls_cert": "seed"}, "not PEM"),
        ({"nats_url": f"nats://{SEED}@127.0.0.1:1,nats://other@127.0.0.1:2"}, "different logins"),
        ({"nats_inbox_prefix": "_INBOX.>"}, "--nats-inbox-prefix"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_a_mistake_is_named_before_connecting_and_quotes_no_secret(settings, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "seed").write_text(SEED)
    (tmp_path / "cut").write_text(SEED[:-1])
    with pytest.raises(SetupError, match=said) as refused:
        BrokerSettings(**settings).auth.connect_options()
    assert SEED[:20] not in str(refused.value)


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    """A deployment on a broker that has the example's permissions."""
    passwords = {user: f"p{secrets.token_hex(8)}" for user in ("stage", "alice", "bob")}
    variables = "".join(f"{user.upper()}_PASSWORD: {password}\n" for user, password in passwords.items())
    with Broker(
        tmp_path_factory.mktemp("tenants"), variables + (ROOT / "examples/permissions.conf").read_text()
    ) as broker:
        urls = {user: broker.url.replace("//", f"//{user}:{password}@") for user, password in passwords.items()}
        with Cluster(urls["stage"], tiny_model, prefix="llm", load_model=faults.paced_model) as cluster:
            cluster.start_all()
            yield SimpleNamespace(urls=urls, cluster=cluster)


def client_of(shared, user, tenant=None):
    return Client(shared.urls[user], tenant=tenant or user, inbox_prefix=f"_INBOX.{user}")


@asynccontextmanager
async def plain_nats(shared, user):
    """Yields a connection, and the list of what the broker has refused it."""
    refused = []

    async def note(error):
        refused.append(str(error))

    async with await nats.connect(shared.urls[user], inbox_prefix=f"_INBOX.{user}", error_cb=note) as connection:
        yield connection, refused


async def test_a_tenant_publishes_cancels_follows_and_replays_its_own(shared):
    async with client_of(shared, "alice") as alice, client_of(shared, "bob") as bob:
        await bob.ask(SHORT, id="own")
        handle = await alice.submit(LONG, id="own")
        live = []
        async for event in handle.events():
            live.append(event)
            if event.seq == 1:
                await handle.cancel()
        assert live[-1].finish_reason == "cancelled"
        assert [event async for event in alice.attach("own").events()] == live
        assert (await alice.attach("own").result()).finish_reason == "cancelled"
        assert (await bob.attach("own").result()).finish_reason == "length"
        async for result in alice.follow_results(replay=True):
            assert result.tenant == "alice"
            if result.id == "own":
                break
        assert (await alice.check({"prompt": "x", "structured_outputs": {"choice": ["a"]}})).ok
        assert "bob" not in (await alice.status()).model_dump_json()


async def test_our_client_is_told_that_another_tenants_requests_are_not_its_own(shared):
    async def refused(call):
        async with client_of(shared, "alice", tenant="bob") as posing:
            with pytest.raises(NotPermitted):
                await call(posing)

    async with client_of(shared, "bob") as bob:
        handle = await bob.submit(LONG | {"max_tokens": 50}, id="private")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(refused, lambda client: client.submit(SHORT))
            tasks.start_soon(refused, lambda client: client.attach("private").cancel())
            tasks.start_soon(refused, lambda client: client.attach("private").result())
            tasks.start_soon(refused, lambda client: anext(client.attach("private").events()))
            tasks.start_soon(refused, lambda client: anext(client.follow(replay=True)))
        assert (await handle.result()).finish_reason == "length"


async def test_the_broker_refuses_a_tenant_everything_else(shared):
    heard = ["llm.>", "_INBOX.>", "_INBOX.bob.>", "llm.out.*.*", "llm.results.bob.*", "llm.tokens.bob.*"]
    heard += ["llm.requests.bob.*", "llm.wake.>", "llm.roll.>", "llm.control.check.bob", "$JS.>"]
    written = ["llm.log.out.alice.x", "llm.out.bob.x", "llm.roll.here", "llm.cancel.bob.x", "llm.control.check.bob"]
    written += ["llm.check.compile.alice", "_INBOX.bob.x", "$JS.API.STREAM.MSG.GET.LLM_OUT", "$JS.ACK.LLM_OUT.x"]
    written += [f"$JS.API.CONSUMER.CREATE.LLM_OUT{rest}" for rest in ("", ".x", ".x.llm.log.out.*.*")]
    written += ["llm.control.replay.bob", "$JS.API.CONSUMER.CREATE.LLM_OUT.x.llm.log.out.alice.*"]
    async with plain_nats(shared, "alice") as (alice, refused):
        for subject in heard:
            await alice.subscribe(subject)
        for subject in written:
            await alice.publish(subject)

        async def all_refused():
            return len(refused) == len(heard + written)

        await eventually(all_refused, "a refusal of each")
        assert [text.split('"')[1] for text in refused] == [subject.lower() for subject in heard + written]

        for wider in ({"id": ">"}, {"id": "a.b"}, {"stream": "jobs"}, {"stream": None, "id": "*"}, {"after": -1}):
            question = json.dumps({"id": "own", "stream": "out"} | wider).encode()
            assert "error" in json.loads((await alice.request("llm.control.replay.alice", question, 30)).data)


async def test_a_stage_answers_to_an_inbox_alone(shared):
    async with plain_nats(shared, "stage") as (operator, _):
        watched = await operator.subscribe("llm.cancel.bob.*")
        names = ("status", "world_size", "check.alice", "replay.alice")
        for name in names:
            for reply in ("llm.cancel.bob.x", "$JS.API.STREAM.DELETE.LLM_PARTS", f"_INBOX.{'x' * 4030}", "_INBOX.>"):
                await operator.publish(f"llm.control.{name}", reply=reply)
        for name in names * 2:
            await operator.request(f"llm.control.{name}", timeout=30)
        assert (await operator.jetstream().stream_info("LLM_PARTS")).config.name == "LLM_PARTS"
        assert watched.pending_msgs == 0
    assert all(stage.alive for stage in shared.cluster.stages)


async def test_a_tenants_reply_subjects_reach_no_other_tenant_and_no_stream(shared):
    async with plain_nats(shared, "alice") as (alice, _), client_of(shared, "bob") as bob:
        await bob.ask(SHORT, id="kept")
        results = await alice.subscribe("llm.results.alice.*")
        for id, reply in {"first": "llm.cancel.bob.next", "second": "$JS.API.STREAM.PURGE.LLM_RESULTS"}.items():
            await alice.publish(f"llm.requests.alice.{id}", json.dumps(SHORT).encode(), reply=reply)
            assert json.loads((await results.next_msg(30)).data)["id"] == id
        assert (await bob.ask(LONG | {"max_tokens": 50}, id="next")).finish_reason == "length"
        assert (await bob.attach("kept").result(timeout=30)).finish_reason == "length"


async def test_a_tenant_can_neither_rewrite_a_consumer_nor_have_its_replay_delivered_elsewhere(shared):
    async with client_of(shared, "alice") as client:
        await client.ask(SHORT, id="secret")
    async with plain_nats(shared, "alice") as (alice, refused), plain_nats(shared, "stage") as (operator, _):
        streams, own = operator.jetstream(), "llm.log.out.alice.*"
        before = await streams.add_consumer("LLM_OUT", durable_name="audit", filter_subject="llm.log.out.bob.*")
        subjects = [subject for info in await streams.streams_info() for subject in info.config.subjects]
        assert len(subjects) == len(KINDS)
        targets = ["_INBOX.operator", *(re.sub(r"[*>]", "record", subject) for subject in subjects)]
        watched = [await operator.subscribe(target) for target in targets]
        await operator.flush()

        question = json.dumps({"id": "secret", "stream": "out"}).encode()
        for target in targets:
            config = {"durable_name": "audit", "filter_subject": own, "deliver_subject": target}
            body = json.dumps({"stream_name": "LLM_OUT", "config": config}).encode()
            await alice.publish(f"$JS.API.CONSUMER.CREATE.LLM_OUT.audit.{own}", body)
            await alice.publish("llm.control.replay.alice", question, reply=target)

        async def is_answered():
            return b'"secret"' in (await alice.request("llm.control.replay.alice", question, 30)).data

        await eventually(is_answered, "a replay to her own inbox")
        await operator.flush()
        assert len(refused) == len(targets)
        assert (await streams.consumer_info("LLM_OUT", "audit")).config == before.config
        assert [each.pending_msgs for each in watched] == [0] * len(targets)


@pytest.mark.parametrize("sharing", [False, True])
async def test_tenants_share_cached_prompts_only_if_the_operator_says_so(broker_url, tiny_model, sharing):
    with Cluster(broker_url, tiny_model, load_model=faults.instant_model, share_prefix_cache=sharing) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            body = {"prompt": list(range(20, 120)), "max_tokens": 2}
            endings = [(await wire.ask(body, tenant=tenant)).ending for tenant in ("alice", "alice", "bob")]
    assert [ending["usage"]["cached_tokens"] > 0 for ending in endings] == [False, True, sharing]
