"""A TCP relay to a test's own broker, for cutting one stage off while the rest go on."""

from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import SocketAttribute


class Relay:
    def __init__(self, host, port):
        self._target, self._connections = (host, port), set()
        self.url, self.is_cut = None, False
        self._audible = anyio.Event()
        self._audible.set()

    @property
    def is_in_use(self):
        return bool(self._connections)

    def silence(self):
        """The connections stay open, and what is sent on them arrives only after `mend`."""
        self._audible = anyio.Event()

    def cut(self):
        self.is_cut = True
        for connection in self._connections:
            connection.cancel()

    def mend(self):
        self.is_cut = False
        self._audible.set()

    async def carry(self, near):
        async def pump(source, sink):
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for data in source:
                    await self._audible.wait()
                    await sink.send(data)
            tasks.cancel_scope.cancel()

        async with near:
            if self.is_cut:
                return
            with suppress(OSError):
                async with await anyio.connect_tcp(*self._target) as far, anyio.create_task_group() as tasks:
                    self._connections.add(tasks.cancel_scope)
                    tasks.start_soon(pump, near, far)
                    tasks.start_soon(pump, far, near)
                self._connections.discard(tasks.cancel_scope)


@asynccontextmanager
async def relay_to(url):
    host, port = url.removeprefix("nats://").split(":")
    relay = Relay(host, int(port))
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, anyio.create_task_group() as tasks:
        relay.url = f"nats://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        tasks.start_soon(listener.serve, relay.carry)
        yield relay
        tasks.cancel_scope.cancel()
