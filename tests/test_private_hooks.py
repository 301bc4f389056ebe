"""The undocumented parts of other libraries that we rely on. Run this before raising a pin in pyproject.toml."""

import asyncio.selector_events
import inspect

import pytest
import uvicorn
from nats.aio.client import Client

from headrace.pipeline.broker.nats_client import NatsClient, header_block

NATS = "nats-py changed a private hook that pipeline/broker/nats_client.py uses"


def parameters_of(owner, name):
    return list(inspect.signature(getattr(owner, name)).parameters) if hasattr(owner, name) else None


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("_build_message", ["self", "sid", "subject", "reply", "data", "headers"]),
        ("_parse_header_lines", ["raw"]),
        ("_attempt_reconnect", ["self"]),
        ("_process_msg", ["self", "sid", "subject", "reply", "data", "headers"]),
    ],
)
def test_nats_py_has_the_methods_that_we_override(name, parameters):
    assert parameters_of(Client, name) == parameters, f"{NATS}: Client.{name}"


async def test_nats_py_calls_those_methods_and_drops_a_message_that_is_built_as_none(broker_url):
    built = []

    class Spy(Client):
        def _build_message(self, sid, subject, reply, data, headers):
            built.append(sid)
            return None if data == b"dropped" else super()._build_message(sid, subject, reply, data, headers)

        @staticmethod
        def _parse_header_lines(raw):
            return {"Name": "replaced"}

    client = Spy()
    await client.connect(broker_url)
    try:
        subscription = await client.subscribe(subject := client.new_inbox())
        for data in (b"dropped", b"kept"):
            await client.publish(subject, data, headers={"Name": "sent"})
        delivered = await subscription.next_msg(60)
    finally:
        await client.close()
    assert built == [getattr(subscription, "_id", None)] * 2, f"{NATS}: Subscription._id, or Client._build_message"
    assert delivered.data == b"kept", f"{NATS}: a message built as None is now delivered"
    assert delivered.headers == {"Name": "replaced"}, f"{NATS}: Client._parse_header_lines is not called"


@pytest.mark.parametrize(("reply", "headers"), [("", None), ("a.reply", None), ("a.reply", {"One": "é", "Two": "2"})])
async def test_our_short_way_to_publish_sends_what_nats_py_does_and_a_raw_listener_hears_it(broker_url, reply, headers):
    client, raw = NatsClient(print), []
    await client.connect(broker_url)
    try:
        parsed = await client.subscribe(subject := client.new_inbox())
        client.raw_listeners[(await client.subscribe(subject))._id] = lambda *message: raw.append(message)
        await client.publish(subject, b"a\r\nbody", reply, headers)
        assert client.publish_now(subject, reply, header_block(headers) if headers else b"", b"a\r\nbody")
        assert not client.publish_now(f"{subject} 1\r\nPUB other", reply, b"", b"")
        theirs, ours = [await parsed.next_msg(60) for _ in range(2)]
        await client.flush()
    finally:
        await client.close()
    assert (ours.subject, ours.reply, ours.headers, ours.data) == (subject, reply, theirs.headers, theirs.data), NATS
    assert (
        raw[0] == raw[1] == (subject.encode(), reply.encode(), b"a\r\nbody", header_block(headers) if headers else None)
    ), NATS


def test_a_header_cannot_hold_a_line_break():
    with pytest.raises(ValueError, match="line break"):
        header_block({"Name": "one\r\nOther: two"})


def test_asyncio_reads_as_much_as_a_transports_max_size():
    changed = "asyncio no longer reads `max_size`, which pipeline/gateway/worker.py sets"
    assert "recv(self.max_size)" in inspect.getsource(asyncio.selector_events), changed


def test_uvicorn_installs_its_signal_handlers_in_a_method_that_we_can_override():
    changed = "uvicorn changed Server.capture_signals, which pipeline/gateway/worker.py overrides"
    assert "with self.capture_signals():" in inspect.getsource(uvicorn.Server.serve), changed
