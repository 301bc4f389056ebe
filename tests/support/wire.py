"""A service with nothing but a NATS client, which knows the public subjects and streams alone."""

import base64
import json
import secrets
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import nats
import nats.errors
import nats.js.errors

PATIENCE_S = 60


@dataclass
class Answer:
    events: list
    result: dict

    def text(self, kind="content"):
        return "".join(event["text"] for event in self.events if event["type"] == kind)

    @property
    def ending(self):
        return self.events[-1]

    @property
    def types(self):
        """The events' types, with runs of one type as one."""
        kinds = [event["type"] for event in self.events]
        return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]


async def eventually(probe, what):
    """The first truthy value of `await probe()`."""
    deadline = anyio.current_time() + PATIENCE_S
    while not (value := await probe()):
        assert anyio.current_time() < deadline, f"gave up waiting for {what}"
        await anyio.sleep(0.02)
    return value


class Wire:
    def __init__(self, client, prefix):
        self.client, self.prefix = client, prefix

    async def submit(self, body, id=None, tenant="default", headers=None):
        id = id or secrets.token_hex(6)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self._store(f"{self.prefix}.requests.{tenant}.{id}", data, headers)
        return id

    async def cancel(self, id, tenant="default"):
        await self._store(f"{self.prefix}.cancel.{tenant}.{id}", b"")

    async def ask(self, body, id=None, tenant="default"):
        return await self.answer(await self.submit(body, id, tenant), tenant)

    async def control(self, name, body=b""):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return json.loads((await self.client.request(f"{self.prefix}.control.{name}", data, timeout=60)).data)

    async def stored(self, log, id, tenant="default"):
        """What the stream `out`, `results` or `tokens` holds for a request."""
        found, seq = [], 0
        while message := await self._get(log, f"{self.prefix}.log.{log}.{tenant}.{id}", after=seq):
            seq, body = message
            found.append(body)
        return found

    async def seen(self, id, kind, tenant="default"):
        """Wait for an event of that type."""

        async def probe():
            return any(event["type"] == kind for event in await self.stored("out", id, tenant))

        await eventually(probe, f"a {kind} event of {id}")

    async def answer(self, id, tenant="default"):
        """Wait for the ending, and check what the protocol promises of every request."""

        async def has_ended():
            last = await self._get("out", f"{self.prefix}.log.out.{tenant}.{id}")
            return last and last[1]["type"] in ("done", "error")

        await eventually(has_ended, f"the ending of {id}")
        events, results = await self.stored("out", id, tenant), await self.stored("results", id, tenant)
        assert [event["seq"] for event in events] == list(range(len(events)))
        assert {(event["v"], event["id"]) for event in events} == {(1, id)}
        assert [event for event in events if event["type"] in ("done", "error")] == events[-1:]
        assert len(results) == 1
        answer = Answer(events, results[0])
        assert answer.result["request_sha256"] == events[0]["request_sha256"]
        assert answer.result["finish_reason"] == answer.ending["finish_reason"]
        if message := answer.result.get("message"):
            assert (message["content"] or "") == answer.text("content")
            assert (message["reasoning"] or "") == answer.text("reasoning")
        return answer

    async def _store(self, subject, data, headers=None):
        await self._retry(lambda: self.client.jetstream().publish(subject, data, headers=headers, timeout=2))

    async def _get(self, log, subject, after=None):
        """The subject's last message, or its next after a sequence: (sequence, body), or None."""
        which = {"last_by_subj": subject} if after is None else {"next_by_subj": subject, "seq": after + 1}
        api = f"$JS.API.STREAM.MSG.GET.{self.prefix.upper()}_{log.upper()}"

        async def get():
            reply = json.loads((await self.client.request(api, json.dumps(which).encode(), timeout=2)).data)
            if "error" in reply and reply["error"]["code"] != 404:
                raise nats.js.errors.APIError.from_error(reply["error"])
            return reply.get("message")

        message = await self._retry(get)
        return message and (message["seq"], json.loads(base64.b64decode(message["data"])))

    async def _retry(self, call):
        passing = (
            nats.errors.TimeoutError,
            nats.errors.NoRespondersError,
            nats.js.errors.NoStreamResponseError,
            nats.js.errors.ServiceUnavailableError,
        )
        deadline = anyio.current_time() + PATIENCE_S
        while True:
            try:
                return await call()
            except passing as error:
                if anyio.current_time() > deadline or getattr(error, "err_code", None) == 10077:  # The stream is full.
                    raise
                await anyio.sleep(0.1)


@asynccontextmanager
async def wire_to(cluster, **options):
    async def quiet(_):
        pass

    servers = cluster.url.split(",")
    client = await nats.connect(servers, max_reconnect_attempts=-1, reconnect_time_wait=0.1, error_cb=quiet, **options)
    try:
        yield Wire(client, cluster.prefix)
    finally:
        with anyio.move_on_after(2, shield=True):
            await client.close()
