"""Cancelling a whole tenant, and erasing requests. Both need an operator's rights on the streams."""

from collections.abc import Iterator

import anyio

from ...schemas.objects import batch_file_ids
from ...schemas.subjects import StreamKind, address_of, last_token_of
from ..broker.connection import ApiError, Connection
from ..broker.layout import NO_STREAM, Streams
from .bodies import checked_name
from .calls import as_client_errors, check_api_access
from .client import PATIENCE_S, Client
from .errors import NoCluster

_CANCELS_AT_ONCE = 32
_POLL_S = 0.1
_STALLED_S = 10.0
# A gateway looks at a running batch's record once a second, and until then it goes on submitting lines.
_BATCH_STOPS_WITHIN_S = 3.0
# The log goes first, which fences a worker that still runs. The job follows, or the worker would take the log for lost.
_OF_A_REQUEST: tuple[StreamKind, ...] = ("tokens", "jobs", "out", "results", "parts")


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
        await check_api_access(self._connection, f"STREAM.INFO.{self._streams.requests.name}", PATIENCE_S)
        count = await self._purge_objects(id)
        if cancelled := await self.cancel_open(id):
            await self._wait_until_ended(cancelled, id)
        kinds: tuple[StreamKind, ...] = ("requests", "cancels", *_OF_A_REQUEST)
        with as_client_errors(self._connection):
            return count + sum([await self._streams.by_kind[kind].purge(self._subject(kind, id)) for kind in kinds])

    async def _purge_objects(self, id: str | None) -> int:
        """Erase stored responses, files and batches. A batch takes its output files and its lines' requests with it."""
        objects, tenant = self._streams.objects, self._client.tenant
        names = ["*"] if id is None else [checked_name("id", id)]
        with as_client_errors(self._connection):
            try:
                has_batches = bool(await objects.counts(objects.subject(tenant, "batch", names[0]), timeout=30))
            except ApiError as error:
                if error.code == NO_STREAM:
                    return 0  # Release 1's stages still run the deployment.
                raise
            count = await objects.purge(objects.subject(tenant, "*", names[0]))
            if not has_batches:
                return count
            await anyio.sleep(_BATCH_STOPS_WITHIN_S)
            for name in batch_file_ids(id) if id else names:
                count += await objects.purge(objects.subject(tenant, "*", name))
            return count + (await self._delete_lines(id) if id else 0)

    async def _delete_lines(self, batch_id: str) -> int:
        """A batch has up to 50,000 requests, and a purge of each would scan a whole stream."""
        still_open = {id for id in await self._open_ids(None) if id.startswith(f"{batch_id}-")}
        for id in still_open:
            await self._client.attach(id).cancel()
        await self._wait_until_ended(still_open, None)
        ended = map(last_token_of, await self._streams.results.counts(self._subject("results", None), timeout=30))
        ids, count = (id for id in ended if id.startswith(f"{batch_id}-")), 0

        async def delete_some() -> None:
            nonlocal count
            for id in ids:
                for stream in (self._streams.by_kind[kind] for kind in _OF_A_REQUEST):
                    deleted = await stream.delete_subject(stream.subject(self._client.tenant, id))
                    count += len(deleted)

        async with anyio.create_task_group() as tasks:
            for _ in range(_CANCELS_AT_ONCE):
                tasks.start_soon(delete_some)
        return count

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
