"""W3C trace context: passed on always, and extended with a span for each stage where OpenTelemetry is set up."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ...schemas.errors import SetupError
from ...schemas.work import RequestHeader

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

# The trace id for a request that came with none: the same in every stage, so that their spans are found together.
_trace_of_run: ContextVar[int] = ContextVar("trace_of_run", default=0)


def traceparent_in(headers: Mapping[str, str]) -> str | None:
    """The `traceparent` header, only if it is well formed, because it is copied into other headers and logs."""
    found = next((value for name, value in headers.items() if name.lower() == "traceparent"), "")
    return found if _TRACEPARENT.fullmatch(found) else None


class Spans:
    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._provider = _exporting_provider(stage) if any(map(os.environ.get, _ENDPOINT_VARIABLES)) else None
        self._tracer = self._provider.get_tracer("headrace") if self._provider else None

    def close(self) -> None:
        if self._provider:
            self._provider.force_flush(timeout_millis=2000)

    @contextmanager
    def around(self, header: RequestHeader) -> Iterator[None]:
        if self._tracer is None:
            yield
            return
        token = _trace_of_run.set(int(header.run, 16))
        try:
            with self.under(header.traceparent, header.tenant, header.id):
                yield
        finally:
            _trace_of_run.reset(token)

    @contextmanager
    def under(self, traceparent: str | None, tenant: str, id: str) -> Iterator[str | None]:
        """A span of this stage. Yields the `traceparent` for work that is done on its behalf."""
        if self._tracer is None:
            yield traceparent
            return
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        w3c, carrier = TraceContextTextMapPropagator(), {"traceparent": traceparent} if traceparent else {}
        with self._tracer.start_as_current_span(
            self._stage,
            w3c.extract(carrier),
            attributes={"headrace.tenant": tenant, "headrace.id": id},
            # Both would export an exception's text, which may quote a prompt.
            record_exception=False,
            set_status_on_exception=False,
        ):
            w3c.inject(carrier)
            yield carrier.get("traceparent")


def _exporting_provider(stage: str) -> "TracerProvider":
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
    except ImportError:
        raise SetupError("an OTLP endpoint is set, which needs Headrace's `otel` extra; install it") from None

    class Ids(RandomIdGenerator):
        def generate_trace_id(self) -> int:
            return _trace_of_run.get() or super().generate_trace_id()

    service = os.environ.get("OTEL_SERVICE_NAME", f"headrace-{stage}")
    provider = TracerProvider(resource=Resource.create({"service.name": service}), id_generator=Ids())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
