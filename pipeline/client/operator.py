"""Cancelling a whole tenant, and erasing requests. Both need an operator's rights on the streams."""

from collections.abc import Iterator

import anyio

from ...schemas.subjects import StreamKind, address_of
from ..broker.connection import Connection
from ..broker.layout import Streams
from .bodies import checked_name
from .calls import as_client_errors, check_api_access
from .client import PATIENCE_S, Client
from .errors import NoCluster

_CANCELS_AT_ONCE = 32
_POLL_S = 0.1
_STALLED_S = 10.0


class Operator:
    def __init__(self, connection: Connection, tenant: str) -> None:
        self._connection, self._streams = connection, Streams(connection)
        self._client = Client._over(connection, tenant)

    async def cancel_open(self, id: str | None = None) -> set[str]:
        """Cancel the tenant's requests that have not ended, or just that one. Returns their ids."""
        # `Stream`'s methods retry for ever, so first rule out a missing right or a missing deployment.
        await check_api_access(self._connection, f"STREAM.INFO.{self._streams.requests.name}", PATIENCE_S)
        ids = await self._open_ids(id)

        async def cancel(some: Iterator[str]) -> None:
            for each in some:
                await self._client.attach(each).cancel()

        async with anyio.create_task_group() as tasks:
            shared = iter(ids)
            for _ in range(_CANCELS_AT_ONCE):
                tasks.start_soon(cancel, shared)
        return ids

    async def purge(self, id: str | None = None) -> int:
        """Erase all that is stored of the tenant or the request, and say how many messages that was.

        Open requests are cancelled first, so that their readers get a terminal event and their workers drop them.
        """
        if cancelled := await self.cancel_open(id):
            await self._wait_until_ended(cancelled, id)
        # Purge the queues, then the request log, then the events. A worker that still runs is then fenced out.
        kinds: tuple[StreamKind, ...] = ("requests", "cancels", "tokens", "jobs", "out", "results", "parts")
        with as_client_errors(self._connection):
            return sum([await self._streams.by_kind[kind].purge(self._subject(kind, id)) for kind in kinds])

    async def _wait_until_ended(self, ids: set[str], id: str | None) -> None:
        try:
            await self._client.world_size()
        except NoCluster:
            return
        left, progress_at = len(ids), anyio.current_time()
        while left and anyio.current_time() - progress_at < _STALLED_S:
            await anyio.sleep(_POLL_S + left / 10_000)
            # A cancel that was carried out after the purge would mark the id as used again.
            busy = await self._open_ids(id) | await self._ids_in("cancels", id)
            if len(busy & ids) < left:
                left, progress_at = len(busy & ids), anyio.current_time()

    async def _open_ids(self, id: str | None) -> set[str]:
        # Read the queue first: a request leaves it only once it has a job or has ended, so none is missed.
        waiting = await self._ids_in("requests", id)
        return waiting | await self._ids_in("jobs", id)

    async def _ids_in(self, kind: StreamKind, id: str | None) -> set[str]:
        with as_client_errors(self._connection):
            subjects = await self._streams.by_kind[kind].counts(self._subject(kind, id), timeout=30)
        return {address[1] for subject in subjects if (address := address_of(subject))}

    def _subject(self, kind: StreamKind, id: str | None) -> str:
        return self._connection.subjects.stored(
            kind, self._client.tenant, ">" if id is None else checked_name("id", id)
        )
