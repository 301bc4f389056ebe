"""W3C trace context: passed on always, and extended with a span for each stage where OpenTelemetry is set up."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..schemas.errors import SetupError
from ..schemas.work import Ticket

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def traceparent_in(headers: Mapping[str, str]) -> str | None:
    """Only a well-formed one, since it is copied into headers and logs."""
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
    def around(self, ticket: Ticket) -> Iterator[None]:
        if self._tracer is None:
            yield
            return
        from opentelemetry.propagate import extract

        parent = extract({"traceparent": ticket.traceparent} if ticket.traceparent else {})
        attributes = {"headrace.tenant": ticket.tenant, "headrace.id": ticket.id}
        with self._tracer.start_as_current_span(self._stage, parent, attributes=attributes, record_exception=False):
            yield


def _exporting_provider(stage: str) -> "TracerProvider":
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise SetupError("an OTLP endpoint is set, which needs Headrace's `otel` extra; install it") from None
    service = os.environ.get("OTEL_SERVICE_NAME", f"headrace-{stage}")
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
