"""A deployment's streams without its stages, and requests that are written into them step by step."""

import json
import secrets
import time
from contextlib import asynccontextmanager

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Storage, Streams
from headrace.pipeline.requests.events import EventWriter
from headrace.pipeline.requests.log import RequestLog
from headrace.schemas.events import Accepted, Content, Usage
from headrace.schemas.results import Message
from headrace.schemas.subjects import Subjects
from headrace.schemas.tokens import Claim, End, Tokens
from headrace.schemas.work import RequestHeader

RETENTION_S = 3600


@asynccontextmanager
async def streams_on(url, size=2**26, prefix=None, **options):
    subjects = Subjects(prefix or f"t{secrets.token_hex(4)}")
    async with connect(Auth(url), subjects, name="test", **options) as connection:
        streams = Streams(connection)
        await streams.create(Storage(size, RETENTION_S, RETENTION_S, 1), replace=False)
        yield streams


def request_log_of(streams):
    return RequestLog(streams, model="m", events_retention_s=RETENTION_S, log_retention_s=RETENTION_S)


def header_of(id, age_s=0, *, tenant="t", run=None):
    received_at = time.time() - age_s
    return RequestHeader(
        tenant=tenant, id=id, run=run or id, request_sha256="0", received_at=received_at, deadline=received_at + 60
    )


async def held_by(stream):
    return [json.loads(stored.data) async for stored in stream.read(stream.subject(">"))]


async def ids_in(stream):
    return sorted(subject.rpartition(".")[2] for subject in await stream.counts(stream.subject(">")))


async def start(streams, header, text):
    """Do what the stages do up to a request's first text. Returns the state of the decode worker that owns it."""
    request_log, events = request_log_of(streams), EventWriter(streams, header)
    await request_log.open(header, None)
    await events.accept(Accepted(prompt_tokens=1))
    state, _ = await request_log.read(header)
    for record in (Claim(run=header.run, owner="w", item=1), Tokens(run=header.run, owner="w", ids=(1,))):
        assert await request_log.append(request_log.subject(header), state, record)
    await events.emit([Content(text=text)])
    return state


async def finish(streams, header, text="hi", *, answer=None):
    """Do all that the stages do for a request. `answer` is the result's text, if that is to differ in size."""
    request_log, events = request_log_of(streams), EventWriter(streams, header)
    state = await start(streams, header, text)
    await request_log.append(request_log.subject(header), state, End(run=header.run, reason="stop", decoded=True))
    await events.catch_up()
    await events.end(request_log.result(header, None, "stop", None, Usage(), Message(content=answer or text)))
