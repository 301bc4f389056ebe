"""The routes of /v1/batches. They write a batch's record and queue it. Any gateway may then run it."""

import time
from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from ....schemas.objects import BATCH_PREFIX, BatchItem, StoredBatch, StoredFile, batch_file_ids
from ...api.json_object import JsonObject
from ...api.openai.errors import HttpError, bad_request, not_found
from ...api.openai.objects import Listing, describe_batch
from ...broker.stream import Conflict
from ..calls import Calls
from ..store import new_name
from .lines import ENDPOINTS

_FIELDS = ("input_file_id", "endpoint", "completion_window", "metadata", "output_expires_after")
_WINDOW_S = 24 * 3600
_MAX_OPEN_BATCHES = 1000
_MAX_METADATA_CHARS = 16 * 1024
# A batch expires this long before its input does, because it needs the input to answer the lines that are left.
_LAST_LINES_S = 600


class BatchRoutes:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._home = calls, calls.deployments.home
        self._store = self._home.store

    async def create(self, tenant: str, request: Request) -> ASGIApp:
        async with self._calls.body_of(tenant, request) as (fields, _):
            body = JsonObject(fields).only(_FIELDS)
        file_id, work, queue = (
            body.need("input_file_id", str),
            self._home.streams.work,
            self._home.connection.subjects.batches(tenant),
        )
        with self._home.reaching_broker():
            if (file := await self._store.file(tenant, file_id)) is None:
                raise not_found("file", "input_file_id")
            batch = _new_batch(body, file, await self._store.retention_s())
            if sum((await work.counts(queue)).values()) >= _MAX_OPEN_BATCHES:
                message = f"This tenant has {_MAX_OPEN_BATCHES} batches that have not ended, the limit."
                raise HttpError(429, "overloaded", message, retryable=True)
            await self._store.take_room(tenant, len(batch.encode()))
            # The item comes first, so that a crash cannot leave a batch that no gateway will run.
            await work.add(queue, BatchItem(id=batch.id, input_file_id=file.id).encode())
            await self._store.put(tenant, "batch", batch.id, batch)
        return JSONResponse(describe_batch(batch))

    async def list_all(self, tenant: str, request: Request) -> ASGIApp:
        listing, found = Listing.of(request.query_params, default_limit=20, most=100), []
        with self._home.reaching_broker():
            for id in listing.in_order(await self._store.ids(tenant, "batch"))[: listing.limit + 1]:
                if stored := await self._store.get(tenant, "batch", id, StoredBatch):
                    found.append(describe_batch(stored[0]))
        return JSONResponse(listing.page(found))

    async def retrieve(self, tenant: str, request: Request) -> ASGIApp:
        with self._home.reaching_broker():
            return JSONResponse(describe_batch((await self._find(tenant, request))[0]))

    async def cancel(self, tenant: str, request: Request) -> ASGIApp:
        with self._home.reaching_broker():
            while True:
                batch, seq = await self._find(tenant, request)
                if batch.cancelling_at:
                    break
                if batch.outcome:
                    raise HttpError(409, "batch_ended", f"The batch is {batch.outcome}, so it cannot be cancelled.")
                now = int(time.time())
                never_ran = {} if batch.owner else {"outcome": "cancelled", "ended_at": now}
                batch = batch.model_copy(update={"cancelling_at": now, **never_ran})
                with suppress(Conflict):
                    await self._store.put(tenant, "batch", batch.id, batch, after=seq)
                    break
        return JSONResponse(describe_batch(batch))

    async def _find(self, tenant: str, request: Request) -> tuple[StoredBatch, int]:
        if found := await self._store.get(tenant, "batch", request.path_params["id"], StoredBatch):
            return found
        raise not_found("batch")


def _new_batch(body: JsonObject, file: StoredFile, retention_s: int) -> StoredBatch:
    body.one_of("completion_window", ["24h"], "24h")
    metadata, now, id = body.labels("metadata"), int(time.time()), BATCH_PREFIX + new_name()
    if len(str(metadata)) > _MAX_METADATA_CHARS:
        raise body.wrong("metadata", f"is over {_MAX_METADATA_CHARS} characters.")
    if file.purpose != "batch":
        raise bad_request("`input_file_id` must name a file whose purpose is batch.", "input_file_id")
    expires_at = min(now + _WINDOW_S, file.expires_at - min(_LAST_LINES_S, (file.expires_at - file.created_at) // 10))
    if expires_at <= now:
        raise bad_request("`input_file_id` names a file that is about to expire. Upload it again.", "input_file_id")
    expiry = body.child("output_expires_after", ("anchor", "seconds"))
    if (lifetime_s := expiry.get("seconds", int)) is not None and lifetime_s < 1:
        raise expiry.wrong("seconds", "must be at least 1.")
    # The broker counts a file's age from its first bytes, which are written as the batch begins.
    new_file = partial(StoredFile, purpose="batch_output", created_at=now, expires_at=now + retention_s)
    output_id, errors_id = batch_file_ids(id)
    return StoredBatch(
        id=id,
        endpoint=body.one_of("endpoint", ENDPOINTS),
        input_file_id=file.id,
        metadata=metadata,
        created_at=now,
        expires_at=expires_at,
        output_lifetime_s=min(lifetime_s or retention_s, retention_s),
        output=new_file(id=output_id, filename=f"{id}_output.jsonl"),
        errors=new_file(id=errors_id, filename=f"{id}_errors.jsonl"),
    )
