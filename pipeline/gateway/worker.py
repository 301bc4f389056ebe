"""Runs the gateway's HTTP server as a worker: opens the socket, serves, and drains."""

import asyncio
import ipaddress
import logging
import resource
import socket
from collections.abc import Generator
from contextlib import contextmanager, suppress

import anyio
import uvicorn
from anyio.abc import TaskStatus
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..config.deployment import GatewayView
from ..supervisor.process import listen
from ..workers.base import Context, Worker
from .app import application
from .auth import Authenticator
from .batches.runner import batch_queue
from .calls import Calls
from .deployments import Deployments

log = logging.getLogger(__name__)

# Above the 60 s of common load balancers, which would otherwise reuse a connection as we close it.
_IDLE_CONNECTION_S = 75
_READ_BYTES = 32 * 1024
_OPEN_FILES = 65_536


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Leave signals to the stage's runner, which drains the worker."""
        yield


class _Protocol(H11Protocol):
    """h11 bounds the size of a request's head, and httptools does not."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # Each connection buffers one read before any limit of ours applies, and asyncio's reads take up to 256 KiB.
        transport.max_size = _READ_BYTES  # type: ignore[attr-defined]
        super().connection_made(transport)


class GatewayWorker(Worker):
    def __init__(self, context: Context, deployment: GatewayView) -> None:
        super().__init__(context)
        keys = (key.get_secret_value() for key in self.settings.api_key)
        hosts = (*self.settings.allowed_host, *([] if ":" in self.settings.host else [self.settings.host]))
        self._auth = Authenticator(keys, self.settings.cors_origin, hosts)
        self._deployments = Deployments(context, deployment)
        self._calls = Calls(self._deployments, context.spans, self.counts)
        self._batches = batch_queue(self._deployments, self.settings.lease)
        config = uvicorn.Config(
            application(self._calls, self._auth, context.name, console=self.settings.console),
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        self._server = _Server(config)
        self._stopped = anyio.Event()

    @property
    def held(self) -> int:
        return len(self._calls.handlers) + self._batches.held

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        _allow_many_connections()
        with listen(self.settings.host, self.settings.port, "--port") as listener:
            # Connections inherit TCP_NODELAY. Without it, a chunk can wait 40 ms for the last one's acknowledgement.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            address, port = listener.getsockname()[:2]
            if not (self._auth.has_keys or ipaddress.ip_address(address).is_loopback):
                log.warning("listening on %s with no --api-key: whoever reaches it can use the model", address)
            async with self._deployments.connected(), anyio.create_task_group() as tasks:
                await tasks.start(self._batches.serve)
                task_status.started(self.settings.http_url(port))
                await self._server.serve([listener])
                tasks.cancel_scope.cancel()
        self._stopped.set()

    async def drain(self) -> None:
        self._server.should_exit = True
        self._calls.end_all()
        await self._stopped.wait()


def _allow_many_connections() -> None:
    """Each stream takes a file descriptor, and the usual soft limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
