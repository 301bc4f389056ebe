"""Logs one line a message to standard error, with the tenant and id of the request but never its text."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from ...schemas.work import RequestHeader

_request: ContextVar[dict[str, str] | None] = ContextVar("request", default=None)


def about(header: RequestHeader) -> AbstractContextManager[None]:
    return about_request(header.tenant, header.id, header.traceparent)


@contextmanager
def about_request(tenant: str, id: str, traceparent: str | None) -> Iterator[None]:
    trace = {"trace_id": traceparent.split("-")[1]} if traceparent else {}
    token = _request.set({"tenant": tenant, "id": id, **trace})
    try:
        yield
    finally:
        _request.reset(token)


class _Formatter(logging.Formatter):
    def __init__(self, stage: str, as_json: bool) -> None:
        super().__init__()
        self._stage, self._as_json = stage, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "stage": self._stage, "message": record.getMessage()}
        extra = dict(_request.get() or {})
        if record.exc_info:
            extra["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | extra)
        line = " ".join([*head.values(), *(f"{name}={value}" for name, value in extra.items())])
        # A library's message may quote a user, who must not be able to forge a line or steer a terminal.
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def configure_logging(stage: str, level: str, style: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(stage, as_json=style == "json"))
    logging.basicConfig(level=max(logging.WARNING, logging.getLevelName(level.upper())), handlers=[handler], force=True)
    logging.getLogger("headrace").setLevel(level.upper())
    logging.captureWarnings(True)
