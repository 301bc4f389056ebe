"""The connection outlives a failing handler, a broker's passing errors and a broker that goes silent."""

import itertools
import json
import secrets

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import ApiError, connect, retry_until_available
from headrace.pipeline.broker.stream import Stream
from headrace.schemas.subjects import Subjects
from support.proxy import relay_to
from support.wire import eventually


@pytest.fixture
async def connection(broker_url):
    async with connect(Auth(broker_url), Subjects(), name="test") as connection:
        yield connection


@pytest.mark.parametrize("way", ["subscribe", "listen"])
async def test_a_handlers_error_is_logged_and_the_next_message_still_comes(connection, caplog, way):
    subject, last = secrets.token_hex(4), anyio.Event()

    def take(message):
        if message.data == b"first":
            raise RuntimeError("the cause")
        last.set()

    async def handle(message):
        take(message)

    async with getattr(connection, way)(subject, take if way == "listen" else handle):
        for data in (b"first", b"last"):
            await connection.publish(subject, data)
        with anyio.fail_after(60):
            await last.wait()
    assert f"the handler of a message on '{subject}' failed" in caplog.text
    assert "RuntimeError: the cause" in caplog.text


async def test_jetstreams_passing_errors_are_retried_and_others_are_not(connection):
    subject, codes = secrets.token_hex(4), iter([10167, 10158, 10059])

    async def refuse(message):
        await connection.publish(message.reply, json.dumps({"error": {"err_code": next(codes)}}).encode())

    async with connection.subscribe(subject, refuse):
        with pytest.raises(ApiError, match="10059"):
            await retry_until_available(lambda: connection.call(subject, b""))


async def test_a_write_that_a_cluster_cannot_log_is_repeated(connection):
    subject = secrets.token_hex(4)
    answers = iter([{"error": {"code": 503, "description": "write 1.blk: no space left on device"}}, {"seq": 7}])

    async def answer(message):
        await connection.publish(message.reply, json.dumps(next(answers)).encode())

    async with connection.subscribe(subject, answer):
        assert await Stream(connection, "tokens").add(subject, b"") == 7


async def test_a_link_that_goes_silent_with_unsent_data_is_left_for_another(broker_url):
    async with (
        relay_to(broker_url) as one,
        relay_to(broker_url) as other,
        connect(Auth(f"{one.url},{other.url}"), Subjects(), name="test", ping_s=0.3) as connection,
    ):
        (one if one.is_in_use else other).silence()
        # This is more than the sockets' buffers take, so the rest stays in the transport.
        connection._client._transport.write(b"PONG\r\n" * 2**22)

        async def has_reconnected():
            return connection.reconnects

        await eventually(has_reconnected, "the failover")
        assert "streams" in await retry_until_available(lambda: connection.api("INFO"))


async def test_the_empty_description_of_a_consumer_that_is_being_deleted_is_a_passing_error(connection):
    subject, empty = secrets.token_hex(4), {"type": "io.nats.jetstream.api.v1.consumer_info_response"}
    answers = iter([empty, empty | {"error": {"err_code": 10014}}])

    async def answer(message):
        await connection.publish(message.reply, json.dumps(next(answers)).encode())

    async with connection.subscribe(subject, answer):
        with pytest.raises(ApiError, match="10014"):
            await retry_until_available(lambda: connection.call(subject, b""))


async def test_a_broker_that_goes_away_during_the_handshake_is_waited_for(broker_url):
    handshakes = itertools.count()

    async def drop_the_first(near):
        if next(handshakes):
            await relay.carry(near)
            return
        async with near:
            await near.send(b'INFO {"headers": true}\r\n')
            await BufferedByteReceiveStream(near).receive_until(b"PING\r\n", 4096)

    async with (
        relay_to(broker_url) as relay,
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(listener.serve, drop_the_first)
        url = f"nats://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        async with connect(Auth(url), Subjects(), name="test", wait_s=60) as connection:
            assert "streams" in await connection.api("INFO")
        tasks.cancel_scope.cancel()
    assert next(handshakes) >= 2
