"""Lists a tenant's requests from the broker, a page at a time. A call's cost does not grow with their number.

A cursor is a stream's sequence, so any gateway can go on from it. A filter can leave a page short or empty: only a
missing cursor says that nothing follows.
"""

import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic_core import from_json

from ....schemas.subjects import is_name, last_token_of
from ....schemas.tokens import EarlyCancel, Open, Release, parse_record
from ....schemas.work import WorkItem
from ...broker.layout import Streams
from ...broker.stream import Stored, Stream
from ...requests.jobs import IS_POSITION

Json = dict[str, Any]

_SEARCH_S = 0.25
# JetStream reads only forwards, so the newest come first by reading windows of sequences, each before the last.
_LARGEST_WINDOW = 4096
_PREVIEW_CHARS = 160
# Open requests come from several streams in turn. A cursor is a sequence plus its stream's offset.
_EXACT, _RUNNING, _ADMITTED, _QUEUED = 1, 2**48, 2 * 2**48, 3 * 2**48


@dataclass(frozen=True)
class Query:
    tenant: str
    limit: int
    id: str = ""
    """The beginning of an id."""
    outcome: str = ""
    cursor: int = 0
    since: int = 0


class Listing(NamedTuple):
    data: list[Json]
    next: int | None
    newest: int | None = None


async def ended_requests(streams: Streams, query: Query) -> Listing:
    """Newest first. The request with the very id that is asked for needs no search, and leads the first page."""
    results, subject = streams.results, streams.results.subject(query.tenant, "*")
    newest, rows = (await results.info())["state"]["last_seq"], list[Json]()
    if query.id and not query.cursor:
        exact = await results.last(results.subject(query.tenant, query.id))
        rows += [row] if exact and exact.seq > query.since and (row := _ended_row(exact, query.outcome)) else []
    oldest = await results.next(subject, query.since)
    before, window = min(query.cursor or newest + 1, newest + 1), query.limit
    floor, deadline = oldest.seq if oldest else before, time.monotonic() + _SEARCH_S
    while before > floor and len(rows) < query.limit:
        start, found = max(before - window, floor), deque[Json](maxlen=query.limit - len(rows))
        async for stored in _between(results, subject, start, before):
            id = last_token_of(stored.subject)
            if id.startswith(query.id) and id != query.id and (row := _ended_row(stored, query.outcome)):
                found.append(row)
        rows += reversed(found)
        before = found[0]["cursor"] if len(rows) == query.limit else start
        window = min(4 * window, _LARGEST_WINDOW)
        if time.monotonic() > deadline:
            break
    return Listing(rows, before if before > floor else None, newest)


async def open_requests(streams: Streams, query: Query) -> Listing:
    """The running ones, and then those that wait, oldest first. The very id that is asked for leads the first page."""
    rows, deadline = dict[str, Json](), time.monotonic() + _SEARCH_S
    async with aclosing(_open_ids(streams, query)) as found:
        async for cursor, id, received_at in found:
            if id.startswith(query.id) and is_name(id) and id not in rows and (id != query.id or cursor == _EXACT):
                state = await _state_of(streams, query.tenant, id)
                if state == "waiting" or cursor < _ADMITTED:  # Otherwise it was listed among the running ones.
                    since = datetime.fromtimestamp(received_at, UTC).isoformat()
                    rows[id] = {"id": id, "cursor": cursor, "state": state, "received_at": since}
            if len(rows) == query.limit or time.monotonic() > deadline:
                return Listing(list(rows.values()), cursor)
    return Listing(list(rows.values()), None)


async def _open_ids(streams: Streams, query: Query) -> AsyncGenerator[tuple[int, str, float]]:
    """Each with its cursor and its time. One may come twice, since a job is several messages."""
    tenant, cursor = query.tenant, query.cursor
    for stream in (streams.requests, streams.jobs) if query.id and not cursor else ():
        if stored := await stream.next(stream.subject(tenant, query.id)):
            yield _EXACT, query.id, stored.stored_at
    # A request is in detokenize's queue from its first claim to its end, and has a job from its admission to its end.
    subject, after = streams.work.subject("detokenize", "any", "*", tenant), max(cursor - _RUNNING, 0)
    while cursor < _ADMITTED and (stored := await streams.work.next(subject, after)):
        after, header = stored.seq, WorkItem.model_validate_json(stored.data).ticket
        yield _RUNNING + after, header.id, header.received_at
    subject, after = streams.jobs.subject(tenant, "*"), max(cursor - _ADMITTED, 0)
    size = _LARGEST_WINDOW if query.id else 4 * query.limit
    while cursor < _QUEUED and (page := await streams.jobs.page(subject, after, headers_only=True, limit=size)):
        for part in page:
            if not part.header(IS_POSITION):
                yield _ADMITTED + part.seq, last_token_of(part.subject), part.stored_at
        after = page[-1].seq
    subject, after = streams.requests.subject(tenant, "*"), max(cursor - _QUEUED, 0)
    while stored := await streams.requests.next(subject, after):
        after = stored.seq
        yield _QUEUED + after, last_token_of(stored.subject), stored.stored_at


async def _state_of(streams: Streams, tenant: str, id: str) -> str:
    last = await streams.tokens.last(streams.tokens.subject(tenant, id))
    return "running" if last and not isinstance(parse_record(last.data), Open | EarlyCancel | Release) else "waiting"


async def _between(stream: Stream, subject: str, start: int, end: int) -> AsyncGenerator[Stored]:
    """A page may fall short when the broker fails, so only a single read can say that nothing is left."""
    after = start - 1
    while after < end - 1 and (first := await stream.next(subject, after)) and first.seq < end:
        yield first
        after = first.seq
        for stored in await stream.page(subject, after, limit=end - 1 - after) if after < end - 1 else ():
            if (after := stored.seq) >= end:
                return
            yield stored


def _ended_row(stored: Stored, outcome: str) -> Json | None:
    if outcome.encode() not in stored.data:  # This spares parsing most of what a search passes over.
        return None
    result = from_json(stored.data)
    error, message = result.get("error") or {}, result.get("message") or {}
    if outcome not in ("", result["finish_reason"], error.get("code")):
        return None
    calls = ", ".join(call["function"]["name"] for call in message.get("tool_calls") or ())
    preview = error.get("message") or message.get("content") or calls
    kept = {name: result[name] for name in ("id", "received_at", "finished_at", "finish_reason", "usage")}
    return kept | {
        "cursor": stored.seq,
        "state": "ended",
        "code": error.get("code"),
        "preview": preview[:_PREVIEW_CHARS],
    }
