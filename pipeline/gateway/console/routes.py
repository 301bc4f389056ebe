"""The NATS protocol over HTTP: store a request, read it by its id, cancel it, check one, and ask for the status."""

import re
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ....schemas.subjects import NAME_RULE, is_name
from ...api.openai.errors import bad_request, not_found, unavailable
from ...client import Handle, NoCluster
from ...observability.tracing import traceparent_in
from ...requests.replay_service import read_presence
from ..bodies import CHOICE_WITH_LOGPROBS_BYTES
from ..calls import Calls
from ..deployments import Deployment
from ..discovery import BROKER, describe_missing
from . import timeline
from .event_stream import EventStream
from .listing import Query, ended_requests, open_requests

_STATUS_MAX_AGE_S = 0.5
_DEFAULT_LIMIT, _MAX_LIMIT = 25, 200
_LISTINGS = {"ended": ended_requests, "open": open_requests}
# A browser must neither keep a tenant's text on disk, nor take it for anything but JSON.
_Json = partial(JSONResponse, headers={"cache-control": "no-store", "x-content-type-options": "nosniff"})


class ConsoleRoutes:
    def __init__(self, calls: Calls, *, shows_hosts: bool) -> None:
        self._calls, self._deployments, self._shows_hosts = calls, calls.deployments, shows_hosts

    async def status(self, tenant: str, request: Request) -> Response:
        deployment = await self._deployment(request)
        await deployment.registry.workers(_STATUS_MAX_AGE_S)
        if (status := deployment.registry.status) is None:
            raise unavailable(describe_missing(BROKER))
        hidden = None if self._shows_hosts else {"workers": {"__all__": {"host", "pid"}}}
        shown = status.model_dump(exclude=hidden, exclude_none=True)
        prefix, models = deployment.connection.subjects.prefix, list(self._deployments.by_model())
        return _Json(shown | {"prefix": prefix, "tenant": tenant, "models": models})

    async def check(self, tenant: str, request: Request) -> Response:
        deployment = await self._deployment(request)
        body = await self._calls.bodies.read(tenant, request, deployment.connection.max_payload)
        if not deployment.connection.connected:
            raise unavailable(describe_missing(BROKER))
        try:
            with self._calls.bodies.holding(tenant, 2 * len(body)):
                answer = await deployment.client(tenant).check(bytes(body), prompt=True)
        except NoCluster:
            raise unavailable(describe_missing("admission" if deployment.connection.connected else BROKER)) from None
        return _Json(answer.model_dump(exclude_none=True))

    async def submit(self, tenant: str, request: Request) -> Response:
        deployment, id = await self._deployment(request), _id_of(request)
        body = await self._calls.bodies.read(tenant, request, deployment.connection.max_payload)
        with self._calls.bodies.holding(tenant, 2 * len(body)), deployment.reaching_broker():
            await deployment.client(tenant).submit(bytes(body), id=id, traceparent=traceparent_in(request.headers))
        return _Json({"id": id}, 202)

    async def list_all(self, tenant: str, request: Request) -> Response:
        deployment, asked = await self._deployment(request), request.query_params
        if (list_some := _LISTINGS.get(asked.get("state", "ended"))) is None:
            raise bad_request("`state` must be `open` or `ended`.", "state")
        if (id := asked.get("id", "")) and not is_name(id):
            raise bad_request(f"An id is {NAME_RULE}.", "id")
        if not 1 <= (limit := _number(request, "limit", _DEFAULT_LIMIT)) <= _MAX_LIMIT:
            raise bad_request(f"`limit` must be from 1 to {_MAX_LIMIT}.", "limit")
        cursor, since = (max(_number(request, name, 0), 0) for name in ("cursor", "since"))
        with deployment.reaching_broker():
            query = Query(tenant, limit, id, asked.get("outcome", ""), cursor, since)
            return _Json((await list_some(deployment.streams, query))._asdict())

    async def retrieve(self, tenant: str, request: Request) -> Response:
        deployment = await self._deployment(request)
        with deployment.reaching_broker():
            if (found := await timeline.describe(deployment.streams, tenant, _id_of(request))) is None:
                raise not_found("request", "id")
        return _Json(found)

    async def events(self, tenant: str, request: Request) -> ASGIApp:
        after, handle = _number(request, "after", -1), await self._attach(tenant, request)
        self._calls.bodies.check_room(tenant, CHOICE_WITH_LOGPROBS_BYTES)

        async def stream(scope: Scope, receive: Receive, send: Send) -> None:
            with self._calls.bodies.holding(tenant, CHOICE_WITH_LOGPROBS_BYTES):
                await EventStream(handle, after, lambda: self._calls.draining)(scope, receive, send)

        return stream

    async def cancel(self, tenant: str, request: Request) -> Response:
        await (handle := await self._attach(tenant, request)).cancel()
        return _Json({"id": handle.id}, 202)

    async def _attach(self, tenant: str, request: Request) -> Handle:
        deployment, id = await self._deployment(request), _id_of(request)
        with deployment.reaching_broker():
            if not (await read_presence(deployment.streams, tenant, id)).exists:
                raise not_found("request", "id")
        return deployment.client(tenant).attach(id)

    async def _deployment(self, request: Request) -> Deployment:
        await self._deployments.refresh()
        return self._deployments.choose(request.query_params.get("model"))


def _id_of(request: Request) -> str:
    id: str = request.path_params["id"]
    if not is_name(id):
        raise bad_request(f"An id is {NAME_RULE}.", "id")
    return id


def _number(request: Request, name: str, default: int) -> int:
    text = request.query_params.get(name, str(default))
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise bad_request(f"`{name}` must be a whole number.", name)
    return int(text)
