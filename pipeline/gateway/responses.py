"""/v1/responses. A stored response is a record of its input, and the request's own events and result are its output."""

import json
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from ...schemas.errors import failure
from ...schemas.events import Accepted, Error, Event
from ...schemas.objects import StoredResponse
from ...schemas.results import Message, Result
from ..api.json_text import to_json
from ..api.openai.errors import HttpError, bad_request, hung_up, not_found
from ..api.openai.objects import count_in
from ..api.openai.parser import Call
from ..api.responses.encoder import ResponsesEncoder
from ..api.responses.errors import reword
from ..api.responses.items import Reference, joined
from ..api.responses.parser import ResponsesRequest, as_replay, as_response
from ..broker.stream import Conflict, Stream
from ..client import EventsExpired, HeadraceError, IdReused
from ..client.from_result import events_of
from ..client.handle import with_full_message
from ..observability.tracing import traceparent_in
from ..requests.events import is_terminal
from ..workers.turns import TenantTurns
from .calls import Calls, Deferred
from .completions import http_error
from .deployments import Deployment
from .kept_logprobs import check_size

Json = dict[str, Any]

_CANCEL_WAITS_S = 5.0
_LOST = failure("internal", "admission", "The broker no longer has this response's request. Send it again.")


class _Found(NamedTuple):
    deployment: Deployment
    tenant: str
    response: StoredResponse

    async def result(self) -> Result | None:
        results = self.deployment.streams.results
        if (stored := await results.last(results.subject(self.tenant, self.response.id))) is None:
            return None
        return await with_full_message(self.deployment.connection, Result.model_validate_json(stored.data))

    async def last_event(self) -> bytes | None:
        out = self.deployment.streams.out
        return stored.data if (stored := await out.last(out.subject(self.tenant, self.response.id))) else None

    async def cancel(self) -> None:
        await self.deployment.client(self.tenant).attach(self.response.id).cancel()


class ResponseRoutes:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._deployments = calls, calls.deployments
        self._with_logprobs = TenantTurns(1)

    async def create(self, tenant: str, request: Request) -> ASGIApp | Deferred:
        async with self._calls.body_of(tenant, request) as (fields, size), AsyncExitStack() as reading:
            deployment = self._deployments.choose(fields.get("model"))
            asked = await self._calls.parse(tenant, size, partial(ResponsesRequest, fields))
            if asked.previous_id or asked.references or asked.background:
                await reading.enter_async_context(self._calls.reading.turn(tenant))
            with deployment.reaching_broker():
                earlier = await self._conversation(tenant, asked.previous_id) if asked.previous_id else []
                referenced = await self._referenced(tenant, asked.references, deployment.connection.max_payload)
            model, size = deployment.view.current.model, size + len(to_json([earlier, *referenced.values()]))
            translate = partial(asked.translate, request.headers, model, int(time.time()), earlier, referenced)
            call, response = await self._calls.parse(tenant, size, translate)
            self._calls.check_can_run(tenant, deployment, as_response(call, response))
            with deployment.reaching_broker():
                if call.keyed:
                    await _check_same_call(_Found(deployment, tenant, response))
                response = await self._store(deployment, tenant, response) if asked.store else response
                if asked.background:
                    await self._submit(deployment, tenant, call, traceparent_in(request.headers))
                    if not call.stream:
                        found = _Found(deployment, tenant, response)
                        return await self._describe(request, found, {"x-request-id": call.id})
        translation = as_replay(response, None) if asked.background else as_response(call, response)
        return self._calls.run(tenant, request, deployment, translation)

    async def retrieve(self, tenant: str, request: Request) -> ASGIApp | Deferred:
        streams, after = (
            request.query_params.get("stream", "false").lower(),
            count_in(request.query_params, "starting_after"),
        )
        if streams not in ("true", "false"):
            raise bad_request("`stream` must be true or false.", "stream")
        with self._deployments.home.reaching_broker():
            found = await self._find(tenant, request.path_params["id"])
            if streams == "false":
                return await self._describe(request, found)
            # The result is read first: once it exists, missing events have gone, and are not still to come.
            if after is not None and await found.result() and not await found.last_event():
                message = "The response's events are no longer stored. Retrieve it without `starting_after`."
                raise HttpError(410, "events_expired", message, "starting_after")
        return self._calls.run(tenant, request, found.deployment, as_replay(found.response, after))

    async def cancel(self, tenant: str, request: Request) -> ASGIApp | Deferred:
        id = request.path_params["id"]

        async def stop() -> Stream:
            found = await self._find(tenant, id)
            if await found.result() is None:
                await found.cancel()
            return found.deployment.streams.results

        async with self._calls.reading.turn(tenant):
            with self._deployments.home.reaching_broker():
                results = await stop()
        with self._deployments.home.reaching_broker(), anyio.move_on_after(_CANCEL_WAITS_S):
            while not await results.last(results.subject(tenant, id)):  # noqa: ASYNC110
                await anyio.sleep(0.05)
        async with self._calls.reading.turn(tenant):
            with self._deployments.home.reaching_broker():
                return await self._describe(request, await self._find(tenant, id))

    async def delete(self, tenant: str, request: Request) -> ASGIApp:
        with self._deployments.home.reaching_broker():
            found = await self._find(tenant, request.path_params["id"])
            if await found.result() is None:
                await found.cancel()
            await found.deployment.store.delete(tenant, "response", found.response.id)
        return JSONResponse({"id": found.response.id, "object": "response", "deleted": True})

    async def _find(
        self, tenant: str, id: str, otherwise: HttpError | None = None, *, only_in: Deployment | None = None
    ) -> _Found:
        for deployment in [only_in] if only_in else self._deployments.all:
            if stored := await deployment.store.get(tenant, "response", id, StoredResponse):
                return _Found(deployment, tenant, stored[0])
        raise otherwise or not_found("stored response")

    async def _store(self, deployment: Deployment, tenant: str, response: StoredResponse) -> StoredResponse:
        await deployment.store.take_room(tenant, len(response.encode()))
        try:
            await deployment.store.put(tenant, "response", response.id, response)
        except Conflict as conflict:  # The call is repeated under its `Idempotency-Key`.
            first = StoredResponse.model_validate_json(conflict.tail.data) if conflict.tail else response
            if (first.settings, first.request_sha256) != (response.settings, response.request_sha256):
                raise http_error(IdReused()) from None
            return first
        return response

    async def _submit(self, deployment: Deployment, tenant: str, call: Call, traceparent: str | None) -> None:
        try:
            await deployment.client(tenant).submit(call.request_body(0), id=call.id, traceparent=traceparent)
        except HeadraceError as error:
            if not call.keyed:
                await deployment.store.delete(tenant, "response", call.id)
            raise http_error(error) from None

    async def _conversation(self, tenant: str, id: str) -> list[Json]:
        param = "previous_response_id"
        found = await self._find(tenant, id, not_found("stored response", param, "previous_response_not_found"))
        message = await self._message_of(found, param)
        return [
            *found.response.messages,
            *joined([{key: value for key, value in message.model_dump(mode="json").items() if value}]),
        ]

    async def _referenced(self, tenant: str, references: Sequence[Reference], limit: int) -> dict[Reference, Json]:
        items, last, message = {}, None, Message()
        for each in references:
            if each.response_id != last:  # A response's items come together, so one is kept at a time.
                found, last = await self._find(tenant, each.response_id, each.not_found()), each.response_id
                message = await self._message_of(found, each.param)
            items[each] = each.within(message)
            if (limit := limit - len(to_json(items[each]))) < 0:
                raise HttpError(413, "too_large", "The items that `input` refers to are too large together.", "input")
        return items

    async def _message_of(self, found: _Found, param: str) -> Message:
        if (result := await found.result()) is None:
            raise HttpError(409, "response_in_progress", f"`{param}` names a response that has not ended.", param)
        return result.message or Message()

    async def _describe(
        self, request: Request, found: _Found, headers: dict[str, str] | None = None
    ) -> Response | Deferred:
        last = await found.last_event()
        if found.response.logprobs and last and is_terminal(last):
            where = found.deployment, found.tenant, found.response.id
            return Deferred(partial(self._describe_in_turn, request, *where, headers))
        return await self._reply(found, last, headers)

    async def _describe_in_turn(
        self, request: Request, deployment: Deployment, tenant: str, id: str, headers: dict[str, str] | None
    ) -> Response:
        """Logprobs make a response large, so a tenant's responses with them are built one at a time."""
        async with self._with_logprobs.turn(tenant):
            if await request.is_disconnected():
                raise hung_up()
            with deployment.reaching_broker():
                found = await self._find(tenant, id, only_in=deployment)
                return await self._reply(found, await found.last_event(), headers)

    async def _reply(self, found: _Found, last: bytes | None, headers: dict[str, str] | None) -> Response:
        # The events also hold the logprobs, and the order of items where reasoning was reopened.
        if last and is_terminal(last):
            handle = found.deployment.client(found.tenant).attach(found.response.id)
            with suppress(EventsExpired):
                return await self._encode(found, handle.events(), headers)
        return await self._encode(found, self._events_without_replay(found, last), headers)

    async def _encode(self, found: _Found, events: AsyncGenerator[Event], headers: dict[str, str] | None) -> Response:
        encoder = ResponsesEncoder(found.response, streams=False)
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Error):
                    encoder.fail(reword(HttpError.of(event)))
                else:
                    encoder.take(0, event)
                check_size(encoder.kept_bytes)
        return Response(encoder.finish(), 200, headers, "application/json")

    async def _events_without_replay(self, found: _Found, last: bytes | None) -> AsyncGenerator[Event]:
        """A response that has not ended shows no output."""
        if result := await found.result():
            for event in events_of(result):
                yield event
        elif last:
            if json.loads(last)["type"] != "accepted":
                yield Accepted(prompt_tokens=0)
        else:
            store, response = found.deployment.store, found.response
            if await store.has_ended(found.tenant, response.id, response.created_at) and not await found.result():
                yield Error(**_LOST.model_dump())


async def _check_same_call(found: _Found) -> None:
    """The key may have served a call that stored no response, or whose response was deleted."""
    streams, id = found.deployment.streams, found.response.id
    first = await streams.results.last(streams.results.subject(found.tenant, id))
    first = first or await streams.out.next(streams.out.subject(found.tenant, id))
    if first and json.loads(first.data).get("request_sha256") not in (None, found.response.request_sha256):
        raise http_error(IdReused())
