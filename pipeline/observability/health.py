"""A stage's own port: `/health` for a container's health check, and Prometheus metrics on any other path."""

from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import make_wsgi_app, start_http_server

from ..supervisor.process import cannot_listen


def serve_health_and_metrics(host: str, port: int, is_ready: Callable[[], bool]) -> None:
    metrics = make_wsgi_app()

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] != "/health":
            return metrics(environ, respond)  # type: ignore[no-any-return]
        status, body = ("200 OK", b"ready\n") if is_ready() else ("503 Service Unavailable", b"not ready\n")
        respond(status, [("Content-Type", "text/plain")])
        return [body]

    try:
        server, _ = start_http_server(port, host)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, "--metrics-port", error) from None
    server.set_app(application)
