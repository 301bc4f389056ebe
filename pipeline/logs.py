"""One line a message, on standard error, carrying the request that it is about and never its text."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from ..schemas.work import Ticket

_request: ContextVar[Ticket | None] = ContextVar("request", default=None)


@contextmanager
def about(ticket: Ticket) -> Iterator[None]:
    token = _request.set(ticket)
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
        extra = {}
        if ticket := _request.get():
            extra = {"tenant": ticket.tenant, "id": ticket.id}
            if ticket.traceparent:
                extra["trace_id"] = ticket.traceparent.split("-")[1]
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
