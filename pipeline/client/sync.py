"""The client for code without an event loop. The asynchronous one does the work, on a thread of its own."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from ...schemas.events import Event
from ...schemas.results import Result
from ...schemas.status import CheckAnswer, Status
from .bodies import Body, M
from .client import PATIENCE_S, Client
from .errors import HeadraceError
from .handle import Handle

T = TypeVar("T")


class _Loop:
    def __init__(self) -> None:
        self.portal: BlockingPortal | None = None

    def run(self, call: Callable[[], Awaitable[T]]) -> T:
        if self.portal is None:
            raise HeadraceError("the client is not open; use it in a `with` block")
        future = self.portal.start_task_soon(call)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the loop must not go on waiting for us.

    def iterate(self, items: AsyncGenerator[T]) -> Generator[T]:
        try:
            while (item := self.run(lambda: anext(items, None))) is not None:
                yield item
        finally:
            # The client may have closed first, or an interrupted step may be closing the generator already.
            with suppress(HeadraceError, RuntimeError):
                self.run(items.aclose)


class SyncHandle:
    """The blocking version of `Handle`."""

    def __init__(self, handle: Handle, loop: _Loop) -> None:
        self.tenant, self.id = handle.tenant, handle.id
        self._handle, self._loop = handle, loop

    def __repr__(self) -> str:
        return f"Sync{self._handle!r}"

    def events(self, after: int = -1) -> Generator[Event]:
        return self._loop.iterate(self._handle.events(after))

    def result(self, *, timeout: float | None = None, check: bool = True) -> Result:
        return self._loop.run(lambda: self._handle.result(timeout=timeout, check=check))

    def parse(self, model: type[M], *, timeout: float | None = None) -> M:
        return self._loop.run(lambda: self._handle.parse(model, timeout=timeout))

    def cancel(self) -> None:
        self._loop.run(self._handle.cancel)


class SyncClient:
    """The blocking version of `Client`. Open it with `with`; any number of threads may share it."""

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
        self._client = Client(
            url,
            tenant=tenant,
            prefix=prefix,
            credentials=credentials,
            nkey=nkey,
            tls_ca=tls_ca,
            tls_cert=tls_cert,
            tls_key=tls_key,
            inbox_prefix=inbox_prefix,
            patience_s=patience_s,
        )
        self.tenant = self._client.tenant
        self._loop = _Loop()
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as opening:
            portal = opening.enter_context(start_blocking_portal())
            opening.enter_context(portal.wrap_async_context_manager(self._client))
            self._loop.portal, self._opened = portal, opening.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.portal = None
        self._opened.close()

    def submit(
        self, body: Body, *, id: str | None = None, traceparent: str | None = None, fresh: bool = False
    ) -> SyncHandle:
        handle = self._loop.run(lambda: self._client.submit(body, id=id, traceparent=traceparent, fresh=fresh))
        return SyncHandle(handle, self._loop)

    def attach(self, id: str, *, wait: bool = False) -> SyncHandle:
        return SyncHandle(self._client.attach(id, wait=wait), self._loop)

    def ask(self, body: Body, *, id: str | None = None, timeout: float | None = None) -> Result:
        return self._loop.run(lambda: self._client.ask(body, id=id, timeout=timeout))

    def parse(
        self, body: Mapping[str, Any], model: type[M], *, id: str | None = None, timeout: float | None = None
    ) -> M:
        return self._loop.run(lambda: self._client.parse(body, model, id=id, timeout=timeout))

    def follow(self, *, replay: bool = False) -> Generator[Event]:
        return self._loop.iterate(self._client.follow(replay=replay))

    def follow_results(self, *, replay: bool = False) -> Generator[Result]:
        return self._loop.iterate(self._client.follow_results(replay=replay))

    def check(self, body: Body, *, prompt: bool = False) -> CheckAnswer:
        return self._loop.run(lambda: self._client.check(body, prompt=prompt))

    def status(self) -> Status:
        return self._loop.run(self._client.status)

    def world_size(self, *, include_dp: bool = True) -> int:
        return self._loop.run(lambda: self._client.world_size(include_dp=include_dp))
