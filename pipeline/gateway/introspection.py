"""The routes that describe the deployments: their models, health, metrics and size."""

from datetime import UTC, datetime
from typing import Any

import anyio
from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...schemas.status import Alarm
from ..api.openai.errors import bad_request, unavailable, unknown_model
from ..observability.alarms import alarm, why_unhealthy
from . import metrics
from .calls import DRAINING, Calls
from .deployments import Deployment

_MODEL_CARD_MAX_AGE_S = 10.0
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class IntrospectionRoutes:
    def __init__(self, calls: Calls, worker_name: str) -> None:
        self._calls, self._deployments, self._home = calls, calls.deployments, calls.deployments.home
        self._worker_name = worker_name
        self._started_at = datetime.now(UTC).replace(microsecond=0)

    async def list_models(self, _: str, request: Request) -> Response:
        await self._deployments.refresh()
        cards = [await self._card(each, request) for each in self._deployments.by_model().values()]
        return JSONResponse(
            {"object": "list", "data": cards} | ({"has_more": False} if _is_anthropics(request) else {})
        )

    async def one_model(self, _: str, request: Request) -> Response:
        await self._deployments.refresh()
        served = self._deployments.by_model()
        if (deployment := served.get(request.path_params["name"])) is None:
            raise unknown_model(served)
        return JSONResponse(await self._card(deployment, request))

    async def health(self, request: Request) -> Response:
        alarms = [alarm("worker_draining", DRAINING)] if self._calls.draining else await self._alarms(request)
        listed = {"alarms": [each.model_dump() for each in alarms]} if alarms else {}
        if why := why_unhealthy(alarms):
            error = unavailable(why)
            return JSONResponse(error.body | listed, error.status, error.headers)
        return JSONResponse({"status": "ok"} | listed)

    async def live(self, _: Request) -> Response:
        """It runs on the event loop, so a gateway that hangs fails by not answering."""
        if any(each.connection.closed.is_set() for each in self._deployments.all):
            raise unavailable("The broker has closed the connection for good.")
        return JSONResponse({"status": "ok"})

    async def metrics(self, _: str, __: Request) -> Response:
        registry = self._home.registry
        alarms = await registry.alarms()
        gauges = metrics.deployment_gauges(registry.status, alarms)
        workers = registry.status.workers if registry.status else ()
        pages = await metrics.gather(self._home.connection, [each.worker for each in workers]) if workers else {}
        own = "gateway", self._worker_name
        pages[own] = (pages.get(own) or generate_latest()) + gauges
        page = await anyio.to_thread.run_sync(metrics.merge, pages)
        return Response(page, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def world_size(self, _: str, request: Request) -> Response:
        if (include_dp := _BOOLEANS.get(request.query_params.get("include_dp", "true").lower())) is None:
            raise bad_request("`include_dp` must be true or false.", "include_dp")
        await self._home.served_model()
        return JSONResponse({"world_size": self._home.view.topology.world_size(include_dp=include_dp)})

    async def _alarms(self, request: Request) -> list[Alarm]:
        """Of every deployment, or of the one that `?prefix=` names."""
        every, asked = self._deployments.all, request.query_params.get("prefix")
        chosen = {
            each.connection.subjects.prefix: each for each in every if asked in (None, each.connection.subjects.prefix)
        }
        if not chosen:
            raise bad_request("`prefix` names no deployment that this gateway serves.", "prefix")
        found = []
        for prefix, deployment in chosen.items():
            for each in await deployment.registry.alarms():
                found.append(
                    each.model_copy(update={"message": f"{prefix}: {each.message}"}) if len(every) > 1 else each
                )
        return found

    async def _card(self, deployment: Deployment, request: Request) -> dict[str, Any]:
        # Discovery brings the running stages' context length, which the record may lack or have out of date.
        await deployment.registry.workers(_MODEL_CARD_MAX_AGE_S if deployment.view.current.max_model_len else 0)
        name, length, since = deployment.view.current.model, deployment.view.current.max_model_len, self._started_at
        card = {"id": name, "object": "model", "created": int(since.timestamp()), "owned_by": "headrace"}
        if _is_anthropics(request):
            card |= {"type": "model", "display_name": name, "created_at": since.isoformat(), "lifecycle": "active"}
        return card | {"max_model_len": length}


def _is_anthropics(request: Request) -> bool:
    return "anthropic-version" in request.headers
