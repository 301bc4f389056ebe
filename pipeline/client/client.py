"""The asynchronous client."""

import hashlib
import json
import os
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Any, Self

from ...schemas.errors import SetupError
from ...schemas.events import Event, parse_event
from ...schemas.results import Result
from ...schemas.status import PROMPT_HEADER, CheckAnswer, Status
from ..broker.connection import Connection, connect
from ..broker.replay import Replay
from ..config.settings import BrokerSettings, resolve
from ..observability.tracing import traceparent_in
from .bodies import Body, M, checked_name, encode
from .calls import as_client_errors, ask, store
from .errors import HeadraceError, NoCluster, not_sent
from .handle import Handle, Log, with_full_message

PATIENCE_S = 30.0
_HEADER_BYTES = 128
_STATUS_S = 10.0
_CHECK_S = 90.0


class Client:
    """One tenant's connection to a deployment. Open it with `async with`; it is for one event loop.

    Omitted arguments come from the commands' environment variables, such as `HEADRACE_NATS_URL`. `patience_s` is how
    long a submit, a cancel or a query waits for a lost broker. Readers wait for it without a limit.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        tenant: str | None = None,
        prefix: str | None = None,
        credentials: str | Path | None = None,
        nkey: str | Path | None = None,
        tls_ca: str | Path | None = None,
        tls_cert: str | Path | None = None,
        tls_key: str | Path | None = None,
        inbox_prefix: str | None = None,
        patience_s: float = PATIENCE_S,
    ) -> None:
        if tenant is None:
            tenant = os.environ.get("HEADRACE_TENANT") or "default"
        self.tenant = checked_name("tenant", tenant)
        self._given = {
            "nats_url": url,
            "prefix": prefix,
            "nats_creds": credentials,
            "nats_nkey": nkey,
            "nats_tls_ca": tls_ca,
            "nats_tls_cert": tls_cert,
            "nats_tls_key": tls_key,
            "nats_inbox_prefix": inbox_prefix,
        }
        self._patience_s = patience_s
        self._opened: Connection | None = None
        self._exits = AsyncExitStack()

    @classmethod
    def _over(cls, connection: Connection, tenant: str = "default", *, patience_s: float = PATIENCE_S) -> Self:
        """For Headrace's own programs: an open client on a connection that its caller keeps and closes."""
        client = cls(tenant=tenant, patience_s=patience_s)
        client._opened = connection
        return client

    async def __aenter__(self) -> Self:
        try:
            settings = resolve(BrokerSettings, self._given)
            connection = connect(settings.auth, settings.subjects, name="client")
            self._opened = await self._exits.enter_async_context(connection)
        except SetupError as error:
            raise NoCluster(str(error)) from None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exits.aclose()

    async def submit(
        self, body: Body, *, id: str | None = None, traceparent: str | None = None, fresh: bool = False
    ) -> Handle:
        """Store a request, and return once the broker has it.

        The same body under the same id runs once, however often it is sent. `fresh` says that the id was never used,
        which saves the first reader a replay of the stream.
        """
        connection, data = self._connection, self._encoded(body)
        name = secrets.token_hex(16) if id is None else checked_name("id", id)
        handle = Handle(connection, self.tenant, name, hashlib.sha256(data).hexdigest(), self._patience_s)
        if fresh or id is None:
            await handle._listen_early()
        # The W3C standard says to drop a malformed traceparent, and not to fail the request.
        trace = traceparent_in({"traceparent": traceparent or ""})
        headers = {"traceparent": trace} if trace else None
        subject = connection.subjects.stored("requests", self.tenant, name)
        send = partial(store, connection, subject, data, headers, self._patience_s)
        await send()
        handle._store_again = send
        return handle

    def attach(self, id: str, *, wait: bool = False) -> Handle:
        """A handle for any process's request. Reading an unused id raises `UnknownRequest`, or with `wait` waits."""
        return Handle(self._connection, self.tenant, checked_name("id", id), None, self._patience_s, wait=wait)

    async def ask(self, body: Body, *, id: str | None = None, timeout: float | None = None) -> Result:
        """Submit a request and wait for its result."""
        return await (await self.submit(body, id=id)).result(timeout=timeout)

    async def parse(
        self, body: Mapping[str, Any], model: type[M], *, id: str | None = None, timeout: float | None = None
    ) -> M:
        """Submit a request under the schema of `model`, and wait for an instance."""
        if not isinstance(body, Mapping):
            raise not_sent("invalid_request", f"The body must be a mapping, not {type(body).__name__}.")
        if body.get("response_format") not in (None, model):
            raise not_sent("invalid_request", "The model is the `response_format`. Leave it out.", "response_format")
        return await (await self.submit({**body, "response_format": model}, id=id)).parse(model, timeout=timeout)

    async def follow(self, *, replay: bool = False) -> AsyncGenerator[Event]:
        """The events of all the tenant's requests: from the first iteration on, or with `replay` all that is stored."""
        async with aclosing(self._follow("out", replay)) as log:
            async for data in log:
                yield parse_event(data)

    async def follow_results(self, *, replay: bool = False) -> AsyncGenerator[Result]:
        """Like `follow`, with one result for each request. A failed request's result is yielded, not raised."""
        async with aclosing(self._follow("results", replay)) as log:
            async for data in log:
                yield await with_full_message(self._connection, Result.model_validate_json(data))

    async def check(self, body: Body, *, prompt: bool = False) -> CheckAnswer:
        """Whether a request would be accepted, without generating. `prompt` asks for the rendered prompt too."""
        headers = {PROMPT_HEADER: "true"} if prompt else None
        answer = await self._ask(f"check.{self.tenant}", self._encoded(body), _CHECK_S, "admission stage", headers)
        return CheckAnswer.model_validate_json(answer)

    async def status(self) -> Status:
        return Status.model_validate_json(await self._ask("status", b"", _STATUS_S, "stage"))

    async def world_size(self, *, include_dp: bool = True) -> int:
        """Tensor-parallel size times data-parallel size, or without `include_dp` the first alone."""
        question = json.dumps({"include_dp": bool(include_dp)}).encode()
        return int(json.loads(await self._ask("world_size", question, _STATUS_S, "stage"))["world_size"])

    @property
    def _connection(self) -> Connection:
        if self._opened is None:
            raise HeadraceError("the client is not open; use it in a `with` block")
        return self._opened

    def _encoded(self, body: Body) -> bytes:
        data, limit = encode(body), self._connection.max_payload - _HEADER_BYTES
        if len(data) > limit:
            raise not_sent("too_large", f"The body is {len(data)} bytes, and the broker takes at most {limit}.")
        return data

    async def _ask(
        self, name: str, data: bytes, timeout: float, who: str, headers: dict[str, str] | None = None
    ) -> bytes:
        subject = self._connection.subjects.control(name)
        return await ask(self._connection, subject, data, self._patience_s, timeout=timeout, who=who, headers=headers)

    async def _follow(self, log: Log, replay: bool) -> AsyncGenerator[bytes]:
        connection = self._connection
        subject, after = connection.subjects.stored(log, self.tenant, "*"), 0 if replay else None
        with as_client_errors(connection):
            async with aclosing(Replay(connection, log, subject, after=after).read(follow=True)) as messages:
                async for stored in messages:
                    yield stored.data
