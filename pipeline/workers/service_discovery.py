"""Answers NATS's service discovery, so that `nats micro ls` lists the workers.

`nats.micro` is not used, because it subscribes to each endpoint, and would answer a request ahead of the stream.
"""

import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from ...schemas.status import WorkerStatus
from ..broker.connection import Connection, Msg

VERSION = ".".join([*re.findall(r"\d+", version("headrace")), "0", "0"][:3])
"""Services must give SemVer, which a Python version such as 0.2.0.dev1 is not."""
_DESCRIPTIONS = {
    "admission": "Checks requests, and renders their prompts.",
    "compile": "Compiles constraints into grammars.",
    "decode": "Runs the model.",
    "detokenize": "Turns tokens into events and results.",
    "gateway": "Serves the HTTP API.",
}


@dataclass
class RequestCounts:
    """What a worker has handled since it started."""

    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    requests: int = 0
    errors: int = 0
    last_error: str = ""
    """Only a code, because a message may quote a tenant's request."""
    seconds: float = 0.0

    def add(self, seconds: float, error_code: str | None) -> None:
        self.requests += 1
        self.seconds += seconds
        if error_code:
            self.errors += 1
            self.last_error = error_code


def describe_service(verb: str, status: WorkerStatus, counts: RequestCounts, prefix: str) -> dict[str, Any]:
    answer = {
        "type": f"io.nats.micro.v1.{verb.lower()}_response",
        "name": _name_of(status),
        "id": status.worker,
        "version": VERSION,
        "metadata": {"prefix": prefix, "stage": status.stage},
    }
    subject = f"{prefix}.requests.*.*" if status.stage == "admission" else f"{prefix}.work.{status.stage}.>"
    endpoint = {"name": status.stage, "subject": subject, "queue_group": ""}
    if verb == "INFO":
        return answer | {"description": _DESCRIPTIONS[status.stage], "endpoints": [endpoint | {"metadata": {}}]}
    if verb == "STATS":
        nanoseconds = int(counts.seconds * 1e9)
        stats = {
            "num_requests": counts.requests,
            "num_errors": counts.errors,
            "last_error": counts.last_error,
            "processing_time": nanoseconds,
            "average_processing_time": nanoseconds // max(counts.requests, 1),
            "data": status.model_dump(include={"requests", "load", "alarms"}, exclude_none=True),
        }
        return answer | {
            "started": counts.started_at.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "endpoints": [endpoint | stats],
        }
    return answer


@asynccontextmanager
async def answering_discovery(
    connection: Connection, root: str, describe: Callable[[], WorkerStatus], counts: RequestCounts
) -> AsyncIterator[None]:
    async def answer(verb: str, question: Msg) -> None:
        if connection.may_answer(question):
            body = describe_service(verb, describe(), counts, connection.subjects.prefix)
            await connection.publish(question.reply, json.dumps(body).encode())

    status = describe()
    async with AsyncExitStack() as subscriptions:
        for verb in ("PING", "INFO", "STATS"):
            for target in ("", f".{_name_of(status)}", f".{_name_of(status)}.{status.worker}"):
                subscription = connection.subscribe(f"{root}.{verb}{target}", partial(answer, verb))
                await subscriptions.enter_async_context(subscription)
        yield


def _name_of(status: WorkerStatus) -> str:
    return f"headrace-{status.stage}"
