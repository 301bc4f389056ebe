"""What a cluster of brokers does otherwise than a single one."""

import secrets
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import ApiError, connect
from headrace.pipeline.broker.layout import Storage, Streams
from headrace.pipeline.broker.stream import Conflict
from headrace.pipeline.config.deployment import GatewayView
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.schemas.subjects import Subjects
from support.broker import broker_cluster
from support.streams import finish, header_of, request_log_of
from support.wire import PATIENCE_S


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with broker_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@asynccontextmanager
async def streams_on(nodes):
    auth, subjects = Auth(",".join(node.url for node in nodes)), Subjects(f"t{secrets.token_hex(4)}")
    async with connect(auth, subjects, name="test") as connection:
        streams = Streams(connection)
        await streams.create(Storage(2**26, 3600, 3600, 3), replace=False)
        with anyio.fail_after(PATIENCE_S):
            yield streams


async def test_refused_writes_do_not_make_a_restarted_replica_store_others_twice(nodes):
    async with streams_on(nodes) as streams:
        timers, jobs = streams.timers, streams.jobs
        for _ in range(3):
            await timers.add(timers.subject(1), b"moved", {"Nats-Msg-Id": "by three reapers"})
        for number in range(3):
            await timers.add(timers.subject(2), b"%d" % number)

        # These refusals are followed by writes that are deleted, and whose ids a restart therefore forgets.
        await jobs.append(jobs.subject("t", "a"), b"first", after=0)
        for _ in range(3):
            with pytest.raises(Conflict):
                await jobs.append(jobs.subject("t", "a"), b"second", after=0)
        await jobs.delete_all([await jobs.add(jobs.subject("t", "b"), b"ended") for _ in range(3)])

        for node in nodes:
            node.kill()
        for node in nodes:
            node.start()
        assert await timers.append(timers.subject(3), b"next", after=0) == 5
        assert await jobs.append(jobs.subject("t", "c"), b"next", after=0) == 5


@pytest.mark.parametrize(("version", "warns"), [("2.9.10", True), ("2.15.1", False)])
async def test_a_stage_warns_of_replicas_on_a_version_that_lets_them_disagree(nodes, caplog, version, warns):
    async with streams_on(nodes) as streams:
        streams.connection._client._server_info["version"] = version
        await GatewayView(streams, start_up(Settings())).join()
    assert (f"replicas on nats-server {version} can come to disagree" in caplog.text) == warns


async def test_an_ended_request_that_comes_again_writes_nothing_to_an_old_cluster(nodes):
    async with streams_on(nodes) as streams:
        streams.connection._client._server_info["version"] = "2.9.10"
        request_log, header = request_log_of(streams), header_of("ended")
        await finish(streams, header)
        last_seq = (await streams.tokens.delete_subject(request_log.subject(header)))[-1].seq
        assert await request_log.open(header, None) is None
        assert await request_log.open(header_of("new"), None) == last_seq + 1


async def test_a_delete_past_the_end_is_not_repeated_for_ever(nodes):
    async with streams_on(nodes) as streams:
        log, subject = streams.tokens, streams.tokens.subject("t", "a")
        kept, deleted = [await log.add(subject, data) for data in (b"kept", b"deleted")]
        async with anyio.create_task_group() as tasks:  # At once, because each waits for a timeout and an election.
            tasks.start_soon(streams.jobs.delete, 1)
            with suppress(ApiError):  # A current broker answers that there is no such message.
                await log.delete_all([deleted, deleted + 1])
        assert [stored.seq async for stored in log.read(subject)] == [kept]
