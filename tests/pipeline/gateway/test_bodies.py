from types import SimpleNamespace

import pytest
from starlette.responses import Response

from headrace.pipeline.api.openai.errors import HttpError
from headrace.pipeline.gateway.bodies import OpenBodies

LIMIT = 128 * 2**20


def test_a_tenant_at_the_limit_of_open_bodies_is_refused_alone_and_only_meanwhile():
    bodies = OpenBodies()
    with bodies.holding("a", 127 * 2**20):
        bodies.check_room("a", 2**20)
        bodies.check_room("b", 160 * 2**20)
        with pytest.raises(HttpError) as raised:
            bodies.check_room("a", 2**20 + 1)
    bodies.check_room("a", 2**20 + 1)
    assert (raised.value.status, raised.value.retryable) == (429, True)


def test_a_call_that_could_never_fit_is_not_told_to_try_again():
    with pytest.raises(HttpError) as raised:
        OpenBodies().check_room("a", 160 * 2**20 + 1)
    assert (raised.value.status, raised.value.retryable) == (413, False)


@pytest.mark.parametrize("headers", [{"content-length": "6"}, {}, {"content-length": "9"}, {"content-length": "2"}])
async def test_a_body_is_read_whole_and_counts_meanwhile_whatever_length_it_declares(headers):
    bodies = OpenBodies()

    async def stream():
        yield b"abc"
        yield b"def"
        with pytest.raises(HttpError):
            bodies.check_room("a", LIMIT - 5)

    assert await bodies.read("a", SimpleNamespace(headers=headers, stream=stream), 10) == b"abcdef"
    with bodies.holding("a", 1):
        bodies.check_room("a", LIMIT - 1)


async def test_a_large_reply_counts_until_it_is_sent():
    bodies, reply, sent = OpenBodies(), Response(bytes(range(256)) * 1000), []

    async def send(message):
        sent.append(message)
        with pytest.raises(HttpError):
            bodies.check_room("a", LIMIT - 255_999)

    await bodies.replying("a", reply, may_refuse=True)({}, None, send)
    assert b"".join(each["body"] for each in sent[1:]) == reply.body
    assert [each["more_body"] for each in sent[1:]] == [True, True, True, False]
    with bodies.holding("a", LIMIT):
        bodies.replying("a", reply, may_refuse=False)
        with pytest.raises(HttpError):
            bodies.replying("a", reply, may_refuse=True)
