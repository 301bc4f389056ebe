"""The undocumented parts of other libraries that we rely on. Run this before raising a pin in pyproject.toml."""

import inspect

import pytest
import uvicorn
from nats.aio.client import Client

NATS = "nats-py changed a private hook that pipeline/broker/connection.py uses"


def parameters_of(owner, name):
    return list(inspect.signature(getattr(owner, name)).parameters) if hasattr(owner, name) else None


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("_build_message", ["self", "sid", "subject", "reply", "data", "headers"]),
        ("_parse_header_lines", ["raw"]),
        ("_attempt_reconnect", ["self"]),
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


def test_uvicorn_installs_its_signal_handlers_in_a_method_that_we_can_override():
    changed = "uvicorn changed Server.capture_signals, which pipeline/gateway/worker.py overrides"
    assert "with self.capture_signals():" in inspect.getsource(uvicorn.Server.serve), changed
