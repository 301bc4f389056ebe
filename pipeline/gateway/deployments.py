"""The deployments that a gateway serves: its own, and one for each other `--serve-prefix`."""

import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import anyio

from ...schemas.errors import SetupError
from ..api.openai.errors import unavailable, unknown_model
from ..broker.background import keep_running
from ..broker.connection import ApiError, connect
from ..broker.layout import Streams
from ..client import Client, NoCluster
from ..config.deployment import GatewayView
from ..config.settings import Settings
from ..startup import start_up
from ..workers.base import Context
from .discovery import BROKER, WorkerRegistry, describe_missing
from .store import ObjectStore

log = logging.getLogger(__name__)

_RECORD_TIMEOUT_S = 1.0
_RECORD_INTERVAL_S = 10.0
_BROKER_TIMEOUT_S = 30.0


class Deployment:
    def __init__(self, streams: Streams, view: GatewayView, stage_wait_s: float) -> None:
        self.stage_wait_s = stage_wait_s
        self.streams, self.view, self.connection = streams, view, streams.connection
        self.registry, self.store = WorkerRegistry(self.connection, view), ObjectStore(streams)

    def client(self, tenant: str) -> Client:
        return Client._over(self.connection, tenant)

    async def served_model(self) -> str:
        """A gateway that started first looks for the record on each call, so that it never lags behind the stages."""
        if self.view.record is None:
            await self.read_record()
        return self.view.current.model

    async def read_record(self) -> None:
        # The runner's periodic check reports a record that contradicts our flags, and stops the process.
        with anyio.move_on_after(_RECORD_TIMEOUT_S), suppress(SetupError, ApiError):
            if self.connection.connected:
                await self.view.check()

    @contextmanager
    def reaching_broker(self) -> Iterator[None]:
        """Stream calls wait for a lost broker for ever, so a route makes them in here."""
        if not self.connection.connected:
            raise unavailable(describe_missing(BROKER))
        try:
            with anyio.fail_after(_BROKER_TIMEOUT_S):
                yield
        except (TimeoutError, ApiError, NoCluster) as error:
            log.warning("the broker did not serve a call: %s", str(error) or "no answer in time")
            raise unavailable(describe_missing(BROKER)) from None


class Deployments:
    def __init__(self, context: Context, view: GatewayView) -> None:
        self._settings = context.startup.settings
        self.home = Deployment(context.streams, view, self._settings.stage_wait)
        """It holds the files and the batches, and serves a call that names no model."""
        self.all: Sequence[Deployment] = [self.home]

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        settings, others = self._settings, []
        async with AsyncExitStack() as stack:
            for prefix in dict.fromkeys(each for each in settings.serve_prefix if each != settings.prefix):
                # The model's flags describe the gateway's own deployment, so the others go by their records alone.
                startup = start_up(Settings(prefix=prefix))
                opening = connect(settings.auth, startup.settings.subjects, name="gateway", wait_s=settings.nats_wait)
                streams = Streams(await stack.enter_async_context(opening), settings.when_full)
                others.append(Deployment(streams, GatewayView(streams, startup), settings.stage_wait))
            self.all = [self.home, *others]
            async with anyio.create_task_group() as tasks:
                for each in self.all:
                    tasks.start_soon(each.store.serve)
                for each in others:
                    tasks.start_soon(keep_running, partial(_follow_record, each), "reading a deployment's record")
                yield
                tasks.cancel_scope.cancel()

    async def refresh(self) -> None:
        for each in self.all:
            await each.served_model()

    def by_model(self) -> dict[str, Deployment]:
        """Of two deployments with one name, the first is served."""
        found: dict[str, Deployment] = {}
        for each in self.all:
            if name := each.view.known_model if len(self.all) > 1 else each.view.current.model:
                found.setdefault(name, each)
        return found

    def choose(self, model: Any) -> Deployment:
        """Raises `HttpError`. Admission checks the name if a lone deployment has no record yet, or if it is no text."""
        if not isinstance(model, str) or (len(self.all) == 1 and self.home.view.known_model is None):
            return self.home
        if model not in (served := self.by_model()):
            raise unknown_model(served)
        return served[model]


async def _follow_record(deployment: Deployment) -> None:
    await deployment.read_record()
    if deployment.view.record is None:
        log.warning(
            "the prefix %s has no deployment yet; it is served once it has", deployment.connection.subjects.prefix
        )
    while True:
        await anyio.sleep(_RECORD_INTERVAL_S)
        await deployment.read_record()
