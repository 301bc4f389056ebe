"""A stage's own port: `/health` for readiness, `/live` for liveness, and Prometheus metrics on any other path."""

from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app, start_http_server

from ..supervisor.process import cannot_listen

Probe = Callable[[], str]
"""Says what is wrong, or returns nothing. It runs on a thread of the server."""


def serve_health_and_metrics(host: str, port: int, *, why_not_ready: Probe, why_not_live: Probe) -> None:
    metrics, probes = make_wsgi_app(), {"/health": ("ready", why_not_ready), "/live": ("live", why_not_live)}

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] not in probes:
            return metrics(environ, respond)  # type: ignore[no-any-return]
        state, probe = probes[environ["PATH_INFO"]]
        why = probe()
        respond("503 Service Unavailable" if why else "200 OK", [("Content-Type", "text/plain")])
        return [(f"not {state}\n{why}\n" if why else f"{state}\n").encode()]

    try:
        server, _ = start_http_server(port, host)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, "--metrics-port", error) from None
    server.set_app(application)
