"""/v1/files. A file passes through in parts, both ways, and is never whole in memory."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse
from starlette.types import ASGIApp

from ...schemas.objects import BatchItem, StoredBatch, StoredFile
from ..api.json_object import JsonObject
from ..api.openai.errors import HttpError, bad_request, hung_up, not_found
from ..api.openai.objects import Listing, count_in, describe_file
from ..api.openai.upload import Upload, check_declared_size
from ..broker.stream import PART_BYTES
from .calls import Calls
from .store import new_name

_SILENCE_S = 60.0
_BUFFER_BYTES = 2 * PART_BYTES
_EXPIRY = "expires_after[seconds]"
_FORM_FIELDS = ("purpose", _EXPIRY, "expires_after[anchor]")
_AS_A_DOWNLOAD = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}


class FileRoutes:
    def __init__(self, calls: Calls) -> None:
        self._bodies, self._home = calls.bodies, calls.deployments.home
        self._store = self._home.store

    async def create(self, tenant: str, request: Request) -> ASGIApp:
        check_declared_size(int(request.headers.get("content-length", 0)))
        upload, now = Upload(request.headers.get("content-type", "")), int(time.time())
        self._bodies.check_room(tenant, _BUFFER_BYTES)
        with self._home.reaching_broker():
            expires_at = now + await self._store.retention_s()
        file = StoredFile(id=f"file-{new_name()}", filename="", purpose="batch", created_at=now, expires_at=expires_at)
        try:
            with self._bodies.holding(tenant, _BUFFER_BYTES):
                async with aclosing(_parts_of(request, upload)) as parts:
                    async for data in parts:
                        with self._home.reaching_broker():
                            await self._store.take_room(tenant, len(data))
                            file = await self._store.extended(tenant, file, data)
            expires_at = min(expires_at, now + (_lifetime_s(upload.finish()) or expires_at))
            file = file.model_copy(update={"filename": upload.filename, "expires_at": expires_at})
            with self._home.reaching_broker():
                await self._store.take_room(tenant, len(file.encode()))
                await self._store.add_file(tenant, file)
        except Exception:
            with suppress(HttpError), self._home.reaching_broker():
                await self._store.delete_file(tenant, file)
            raise
        return JSONResponse(describe_file(file))

    async def list_all(self, tenant: str, request: Request) -> ASGIApp:
        listing = Listing.of(request.query_params, default_limit=10_000, most=10_000)
        purpose, found = request.query_params.get("purpose"), []
        with self._home.reaching_broker():
            for id in listing.in_order(await self._store.ids(tenant, "file")):
                if (file := await self._store.file(tenant, id)) and purpose in (None, file.purpose):
                    found.append(describe_file(file))
                if len(found) > listing.limit:
                    break
        return JSONResponse(listing.page(found))

    async def retrieve(self, tenant: str, request: Request) -> ASGIApp:
        return JSONResponse(describe_file(await self._find(tenant, request)))

    async def content(self, tenant: str, request: Request) -> ASGIApp:
        file = await self._find(tenant, request)
        self._bodies.check_room(tenant, _BUFFER_BYTES)

        async def parts() -> AsyncGenerator[bytes]:
            with self._bodies.holding(tenant, _BUFFER_BYTES):
                async with aclosing(self._store.content(tenant, file.id, file.parts)) as content:
                    async for data in content:
                        yield data

        # With the length stated, a client notices a download that a purge or a lost broker has cut short.
        headers = _AS_A_DOWNLOAD | {"content-length": str(file.size)}
        return StreamingResponse(parts(), headers=headers, media_type="application/octet-stream")

    async def delete(self, tenant: str, request: Request) -> ASGIApp:
        file, work = await self._find(tenant, request), self._home.streams.work
        with self._home.reaching_broker():
            async with aclosing(work.read(self._home.connection.subjects.batches(tenant))) as queued:
                items = [BatchItem.model_validate_json(each.data) async for each in queued]
            for item in items:
                found = (
                    await self._store.get(tenant, "batch", item.id, StoredBatch)
                    if item.input_file_id == file.id
                    else None
                )
                if found and not found[0].outcome:
                    raise HttpError(409, "file_in_use", f"The batch {item.id} reads this file. Cancel it first.")
            await self._store.delete_file(tenant, file)
        return JSONResponse({"id": file.id, "object": "file", "deleted": True})

    async def _find(self, tenant: str, request: Request) -> StoredFile:
        with self._home.reaching_broker():
            if file := await self._store.file(tenant, request.path_params["id"]):
                return file
        raise not_found("file")


async def _parts_of(request: Request, upload: Upload) -> AsyncGenerator[bytes]:
    pieces = request.stream()
    while True:
        try:
            with anyio.fail_after(_SILENCE_S):
                piece = await anext(pieces, None)
        except ClientDisconnect:
            raise hung_up() from None
        except TimeoutError:
            raise HttpError(408, "timeout", f"No byte of the file came for {_SILENCE_S:g} s.", retryable=True) from None
        upload.feed(piece or b"")
        while len(upload.data) >= (1 if piece is None else PART_BYTES):
            yield bytes(upload.data[:PART_BYTES])
            del upload.data[:PART_BYTES]
        if piece is None:
            return


def _lifetime_s(form: Mapping[str, str]) -> int | None:
    """Check the form's fields, and return the lifetime that they ask for."""
    JsonObject(dict(form)).only(_FORM_FIELDS)
    if form.get("purpose") != "batch":
        raise bad_request("`purpose` must be batch: nothing else here reads a file.", "purpose")
    return count_in(form, _EXPIRY)
