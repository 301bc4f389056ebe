"""The gateway's table of routes, and what every route shares: the caller's tenant, and errors in its API's shape."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from ...schemas.errors import RequestError
from ..api.anthropic import errors as anthropic_errors
from ..api.openai.errors import HttpError, internal
from ..api.responses import errors as responses_errors
from ..client import HeadraceError
from ..observability.metrics import HTTP_CALLS
from .auth import Authenticator
from .batches.routes import BatchRoutes
from .browsers import Hosts
from .calls import Calls, Deferred
from .completions import http_error
from .console.page import Page
from .console.routes import ConsoleRoutes
from .files import FileRoutes
from .generation import GenerationRoutes
from .introspection import IntrospectionRoutes
from .responses import ResponseRoutes

log = logging.getLogger(__name__)

Handler = Callable[[str, Request], Awaitable[ASGIApp | Deferred]]
"""It takes the caller's tenant."""

_NO_ROUTE = (
    "There is no such route. This server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
    "/v1/files, /v1/batches, /v1/models, /tokenize and /detokenize."
)
_WITH_STORED_TEXT = ("/v1/responses/", "/v1/files", "/v1/batches")
_REWORDED = {"/v1/messages": anthropic_errors.reword, "/v1/responses": responses_errors.reword}


def application(calls: Calls, auth: Authenticator, worker_name: str, *, console: bool) -> ASGIApp:
    generation, about = GenerationRoutes(calls), IntrospectionRoutes(calls, worker_name)
    responses, files, batches = ResponseRoutes(calls), FileRoutes(calls), BatchRoutes(calls)
    table: dict[str, dict[str, Handler]] = {
        "/v1/chat/completions": {"POST": partial(generation.complete, "chat")},
        "/v1/completions": {"POST": partial(generation.complete, "text")},
        "/v1/responses": {"POST": responses.create},
        "/v1/responses/{id}": {"GET": responses.retrieve, "DELETE": responses.delete},
        "/v1/responses/{id}/cancel": {"POST": responses.cancel},
        "/v1/messages": {"POST": generation.messages},
        "/v1/messages/count_tokens": {"POST": generation.count_tokens},
        "/v1/files": {"POST": files.create, "GET": files.list_all},
        "/v1/files/{id}": {"GET": files.retrieve, "DELETE": files.delete},
        "/v1/files/{id}/content": {"GET": files.content},
        "/v1/batches": {"POST": batches.create, "GET": batches.list_all},
        "/v1/batches/{id}": {"GET": batches.retrieve},
        "/v1/batches/{id}/cancel": {"POST": batches.cancel},
        "/tokenize": {"POST": generation.tokenize},
        "/detokenize": {"POST": generation.detokenize},
        "/v1/models": {"GET": about.list_models},
        "/v1/models/{name:path}": {"GET": about.one_model},
        "/metrics": {"GET": about.metrics},
        "/get_world_size": {"GET": about.world_size},
    }
    routes = [_route(calls, auth, path, handlers, _hosts_of(path)) for path, handlers in table.items()]
    routes += _console_routes(calls, auth) if console else []
    routes += [Route("/health", about.health), Route("/live", about.live)]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((HttpError, HTTPException, Exception), _refusal))
    if not auth.origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=auth.origins,
        allow_methods=("GET", "POST", "PUT", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("x-request-id", "x-should-retry", "retry-after"),
    )


def _console_routes(calls: Calls, auth: Authenticator) -> list[Route]:
    console, page = ConsoleRoutes(calls, shows_hosts=not auth.has_keys), Page()
    table: dict[str, dict[str, Handler]] = {
        "/v1/status": {"GET": console.status},
        "/v1/check": {"POST": console.check},
        "/v1/requests": {"GET": console.list_all},
        "/v1/requests/{id}": {"PUT": console.submit, "GET": console.retrieve},
        "/v1/requests/{id}/events": {"GET": console.events},
        "/v1/requests/{id}/cancel": {"POST": console.cancel},
    }
    routes = [_route(calls, auth, path, handlers, Hosts.OURS) for path, handlers in table.items()]
    return [*routes, Route("/", page.serve), Route("/console/{name}", page.serve)]


def _hosts_of(path: str) -> Hosts:
    return Hosts.ANY_FOR_PROGRAMS if path.startswith(_WITH_STORED_TEXT) else Hosts.ANY


def _route(calls: Calls, auth: Authenticator, path: str, handlers: dict[str, Handler], hosts: Hosts) -> Route:
    return Route(path, partial(_serve, calls, auth, hosts, handlers), methods=list(handlers))


async def _serve(
    calls: Calls, auth: Authenticator, hosts: Hosts, handlers: dict[str, Handler], request: Request
) -> ASGIApp:
    try:
        method, tenant = "GET" if request.method == "HEAD" else request.method, auth.tenant_of(request.headers, hosts)
        async with calls.reading.turn(tenant) if _reads_records(method, request.scope["route"].path) else nullcontext():
            reply = await handlers[method](tenant, request)
        if isinstance(reply, Deferred):
            reply = await reply.make()
        return calls.bodies.replying(tenant, reply, may_refuse=_is_repeatable(request))
    except (HttpError, RequestError, HeadraceError) as error:
        refusal = _as_http_error(error)
        # The parser's frames hold the whole body, in a cycle that is seldom collected.
        error.__traceback__ = error.__context__ = None
    if request.method == "POST":
        HTTP_CALLS.labels(refusal.status).inc()
        log.info("%s %d %s", request.scope["route"].path, refusal.status, refusal.code)
    return await _refusal(request, refusal)


def _reads_records(method: str, path: str) -> bool:
    """The calls that take a body, and a response's cancel, may wait for long. They take their own turns."""
    is_quick = method in ("GET", "DELETE") or path == "/v1/batches/{id}/cancel"
    return is_quick and path.startswith((*_WITH_STORED_TEXT, "/v1/requests"))


def _is_repeatable(request: Request) -> bool:
    """Only such a call may be refused once it has been handled, since another's retry would store a second object."""
    path = request.scope["route"].path
    if request.method != "POST" or path not in ("/v1/responses", "/v1/files", "/v1/batches"):
        return True
    return path == "/v1/responses" and "idempotency-key" in request.headers


def _as_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case RequestError():
            return HttpError.of(error.failure)
        case HeadraceError():
            return http_error(error)
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            return HttpError(405, "unknown_route", f"This route takes {allowed}.")
        case HTTPException():
            return HttpError(error.status_code, "unknown_route", _NO_ROUTE)
    return internal()


async def _refusal(request: Request, error: Exception) -> Response:
    refusal = _as_http_error(error)
    for start, reword in _REWORDED.items():
        refusal = reword(refusal) if request.scope["path"].startswith(start) else refusal
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    return JSONResponse(refusal.body, refusal.status, refusal.headers | headers)
