"""One request as a timeline, from whatever the broker still has of its log, its events and its result."""

from collections import deque
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from ....schemas.results import Result, Takeover
from ....schemas.tokens import Claim, Open, parse_record
from ...broker.layout import Streams
from ...client.handle import with_full_message
from ...requests.takeovers import Takeovers, ms_since

Json = dict[str, Any]

_MAX_STEPS = 200
# What a step keeps of its first event. The text is in the events and the result.
_DETAILS = ("prompt_tokens", "backend", "reasoning_tokens", "cause", "name")


async def describe(streams: Streams, tenant: str, id: str) -> Json | None:
    """None if the broker has nothing under the id."""
    queued = await streams.requests.last(streams.requests.subject(tenant, id))
    opening, claim, takeovers = await _read_log(streams, tenant, id)
    stored = await streams.results.last(streams.results.subject(tenant, id))
    result = Result.model_validate_json(stored.data) if stored else None
    if result and opening and opening.run != result.result_id:
        result = None  # Results outlive events, and this one is of an earlier use of the id.
    if result:
        result = await with_full_message(streams.connection, result)
        received_at, steps = result.received_at.timestamp(), _steps_of(result)
    elif opening:
        received_at, steps = opening.ticket.received_at, [_takeover(each) for each in takeovers.found]
        steps += [{"type": "started", "at_ms": ms_since(received_at, claim.at)}] if claim and claim.at else []
    elif queued:
        received_at, steps = queued.stored_at, []
    else:
        return None
    steps += await _steps_of_events(streams, tenant, id, received_at)
    steps.sort(key=lambda step: (step["type"] != "accepted", step["at_ms"] or 0))
    if result:
        steps.append(
            {
                "type": "error" if result.error else "done",
                "at_ms": ms_since(received_at, result.finished_at.timestamp()),
            }
        )
    return {
        "id": id,
        "state": "ended" if result else "running" if claim else "waiting",
        "received_at": datetime.fromtimestamp(received_at, UTC).isoformat(),
        "timeline": [{"type": "received", "at_ms": 0}, *steps],
        "result": result and result.model_dump(mode="json", exclude_none=True),
    }


async def _read_log(streams: Streams, tenant: str, id: str) -> tuple[Open | None, Claim | None, Takeovers]:
    """The opening, the first claim and the later ones."""
    opening, claim, takeovers = None, None, Takeovers()
    async for stored in streams.tokens.read(streams.tokens.subject(tenant, id)):
        takeovers.read(record := parse_record(stored.data))
        opening = record if isinstance(record, Open) else opening
        claim = claim or (record if isinstance(record, Claim) else None)
    return opening, claim, takeovers


async def _steps_of_events(streams: Streams, tenant: str, id: str, received_at: float) -> deque[Json]:
    """A step for each run of events of one type."""
    steps, previous = deque[Json](maxlen=_MAX_STEPS), None
    async for stored in streams.out.read(streams.out.subject(tenant, id)):
        event = from_json(stored.data)
        if (kind := (event["type"], event.get("index"))) != previous and event["type"] not in ("done", "error"):
            details = {name: event[name] for name in _DETAILS if name in event}
            steps.append({"type": event["type"], "at_ms": ms_since(received_at, stored.stored_at), **details})
        previous = kind
    return steps


def _steps_of(result: Result) -> list[Json]:
    steps = [_takeover(each) for each in result.takeovers or ()]
    if result.timings and result.timings.first_token_ms is not None:
        steps.append({"type": "started", "at_ms": result.timings.queued_ms})
    return steps


def _takeover(takeover: Takeover) -> Json:
    return {"type": "takeover", **takeover.model_dump()}
