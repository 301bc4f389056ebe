"""`EventWriter`, `Backpressure` and `Quarantine`, each by itself on a real broker."""

import json
import time
from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime
from unittest.mock import AsyncMock

import anyio
import pytest

from headrace.pipeline.broker.stream import Conflict
from headrace.pipeline.requests.backpressure import Backpressure
from headrace.pipeline.requests.events import EventWriter
from headrace.pipeline.requests.log import RequestLog
from headrace.pipeline.requests.quarantine import Quarantine
from headrace.pipeline.workers.compile import CompileWorker
from headrace.schemas.errors import RequestError, failure
from headrace.schemas.events import Accepted, Content, ToolCallDelta, Usage
from headrace.schemas.grammar import Grammar
from headrace.schemas.job import Job, Sampling
from headrace.schemas.results import Message, Result
from headrace.schemas.work import RequestHeader, WorkItem
from support.streams import streams_on

HEADER = RequestHeader(tenant="t", id="a", run="r", request_sha256="0", received_at=0, deadline=60)
GRAMMAR = Grammar(backend="xgrammar", syntax="ebnf", source="")


@pytest.fixture
async def streams(broker_url):
    async with streams_on(broker_url, 2**22) as streams:
        yield streams


async def stored_in(stream, *fields):
    records = [json.loads(stored.data) async for stored in stream.read(stream.subject(">"))]
    return [tuple(record.get(field) for field in fields) for record in records]


def result(finish_reason, run="r"):
    times = dict.fromkeys(["received_at", "finished_at"], datetime(2026, 1, 1, tzinfo=UTC))
    names = {"tenant": "t", "id": "a", "result_id": run, "request_sha256": "0", "model": "m"}
    return Result(finish_reason=finish_reason, usage=Usage(), **names, **times)


async def test_a_writer_that_lags_skips_the_text_that_another_has_written(streams):
    first, second = EventWriter(streams, HEADER), EventWriter(streams, HEADER)
    await first.accept(Accepted(prompt_tokens=3))
    await second.catch_up()
    await first.emit(Content(text=text) for text in "ab")
    await second.emit(Content(text=text) for text in "abc")
    await first.emit(Content(text=text) for text in "cd")
    assert await stored_in(streams.out, "seq", "text") == [(0, None), (1, "ab"), (2, "c"), (3, "d")]
    assert await second.prompt_tokens() == 3


@pytest.mark.parametrize("pieces", [["a", "b", "c", "{"], ["abc", "{", "d", "e"], ["ab", "x", "{"], ["ab"], []])
@pytest.mark.parametrize("has_caught_up", [False, True])
async def test_a_writer_adds_nothing_to_events_whose_text_is_not_its_own(streams, pieces, has_caught_up):
    first, second = EventWriter(streams, HEADER), EventWriter(streams, HEADER)
    await first.emit(Content(text=text) for text in ("ab", "c"))
    await first.emit([ToolCallDelta(index=0, arguments="{")])
    if has_caught_up or not pieces:
        await second.catch_up()

    async def write():
        await second.emit(Content(text=text) for text in pieces)
        second.check_text()

    with pytest.raises(RequestError, match="The broker has lost"):
        await write()
    assert await stored_in(streams.out, "type") == [("content",), ("tool_call",)]


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_writer_that_finds_its_last_event_missing_repeats_no_text(streams, monkeypatch, is_lost):
    """The event is either lost, or unknown only to a replica that lags and answers once."""
    monkeypatch.setattr("headrace.pipeline.requests.events._LOST_AFTER_S", 0.1)
    writer, subject = EventWriter(streams, HEADER), streams.out.subject("t", "a")
    for text in "ab":
        await writer.emit([Content(text=text)])
    first, append = await streams.out.next(subject), streams.out.append

    async def refuse_once(*_, **__):
        monkeypatch.setattr(streams.out, "append", append)
        raise Conflict(first)

    if is_lost:
        await streams.out.purge(subject)
        await streams.out.add(subject, first.data, {"Headrace-Covered": "1"})
    else:
        monkeypatch.setattr(streams.out, "append", refuse_once)
    with pytest.raises(RequestError, match="The broker has lost") if is_lost else nullcontext():
        await writer.emit([Content(text="c")])
    assert "".join(text for (text,) in await stored_in(streams.out, "text")) == ("a" if is_lost else "abc")


async def test_a_writer_goes_on_from_events_without_a_checksum_and_the_next_checks_them_all(streams):
    event = Content(text="ab", id="a", seq=0).encode()
    await streams.out.add(streams.out.subject("t", "a"), event, {"Headrace-Covered": "2"})
    for text in ("abé", "abéd"):
        await (writer := EventWriter(streams, HEADER)).emit(Content(text=each) for each in text)
        writer.check_text()
    with pytest.raises(RequestError, match="The broker has lost"):
        await EventWriter(streams, HEADER).emit(Content(text=each) for each in "xbéde")
    assert await stored_in(streams.out, "text") == [("ab",), ("é",), ("d",)]


async def test_the_terminal_event_follows_the_stored_result_and_comes_once(streams):
    await streams.results.add(streams.results.subject("t", "a"), result("length").encode())
    for writer in (EventWriter(streams, HEADER), EventWriter(streams, HEADER)):
        await writer.end(result("stop"))
        await writer.emit([Content(text="late")])
        assert writer.ended
    assert await stored_in(streams.out, "type", "finish_reason") == [("done", "length")]
    assert await stored_in(streams.results, "finish_reason") == [("length",)]


async def test_a_result_from_an_earlier_use_of_the_id_is_not_adopted(streams):
    await streams.results.add(streams.results.subject("t", "a"), result("length", run="earlier").encode())
    writer = EventWriter(streams, HEADER)
    assert await writer.stored_result() is None
    await writer.end(result("stop"))
    assert await writer.stored_result() == result("stop")
    assert await stored_in(streams.out, "finish_reason") == [("stop",)]


async def test_a_purged_request_gets_no_more_events_and_no_result(streams):
    writer = EventWriter(streams, HEADER)
    await writer.accept(Accepted(prompt_tokens=3))
    await streams.out.purge(streams.out.subject("t", "a"))
    await writer.emit([Content(text="late")])
    await writer.end(result("stop"))
    assert await stored_in(streams.out) == await stored_in(streams.results) == []


@asynccontextmanager
async def backpressure_on(streams):
    await (backpressure := Backpressure(streams)).refresh()
    async with anyio.create_task_group() as tasks:
        for census in backpressure._censuses.values():
            tasks.start_soon(census.serve)
        yield backpressure
        tasks.cancel_scope.cancel()


async def fill(streams, kind, share):
    stream, limit = streams.by_kind[kind], (await streams.use())[kind].max_bytes
    for number in range(4):
        await stream.add(stream.subject("large", number), bytes(int(share * limit / 4)))


@pytest.mark.parametrize(
    ("kind", "share", "refused"),
    [
        ("out", 0.78, []),
        ("out", 0.82, ["large"]),
        ("results", 0.88, ["large"]),
        ("results", 0.92, ["large", "small"]),
        ("jobs", 0.92, ["large", "small"]),
        ("parts", 0.92, ["large"]),
    ],
)
async def test_the_tenant_that_fills_a_stream_is_refused_before_the_others(streams, monkeypatch, kind, share, refused):
    monkeypatch.setattr("headrace.pipeline.storage.census._WAIT_S", 60)
    monkeypatch.setattr("headrace.pipeline.requests.backpressure._PAUSE_S", -60)
    await fill(streams, kind, share)
    async with backpressure_on(streams) as backpressure:
        assert [tenant for tenant in ("large", "small") if await backpressure.refusal(tenant, 100)] == refused


@pytest.mark.parametrize(
    ("when_full", "share", "refused", "starts"),
    [
        ("drop-events", 0.86, [], True),
        ("drop-events", 0.89, ["large"], True),
        ("drop-events", 0.92, ["large", "small"], True),
        ("refuse", 0.89, [], True),
        ("refuse", 0.92, [], False),
    ],
)
async def test_admitted_work_goes_on_after_new_work_is_refused(streams, monkeypatch, when_full, share, refused, starts):
    monkeypatch.setattr("headrace.pipeline.storage.census._WAIT_S", 60)
    monkeypatch.setattr("headrace.pipeline.requests.backpressure._PAUSE_S", -1)
    streams.when_full = when_full
    await fill(streams, "results", share)
    async with backpressure_on(streams) as backpressure:
        assert await backpressure.refusal("large")
        assert [tenant for tenant in ("large", "small") if await backpressure.refusal_to_start(tenant)] == refused
        assert backpressure.may_start_queued_work() == starts


async def test_a_full_stream_pauses_a_worker_only_briefly(streams, monkeypatch):
    await fill(streams, "out", 0.92)
    async with backpressure_on(streams) as backpressure:
        monkeypatch.setattr("headrace.pipeline.requests.backpressure._PAUSE_S", 60)
        assert not backpressure.has_room_for_endings()
        monkeypatch.setattr("headrace.pipeline.requests.backpressure._PAUSE_S", -60)
        assert backpressure.has_room_for_endings()


@pytest.mark.parametrize("waits_for", ["_PAUSE_S", "_CLEANER_START_S"])
async def test_a_request_in_hand_waits_for_the_cleaner_and_is_not_refused(streams, monkeypatch, waits_for):
    monkeypatch.setattr("headrace.pipeline.storage.census._WAIT_S", 60)
    for name in ("_PAUSE_S", "_CLEANER_START_S"):
        monkeypatch.setattr(f"headrace.pipeline.requests.backpressure.{name}", 60 if name == waits_for else 0)
    await fill(streams, "out", 0.92)

    async def clean():
        await streams.out.purge(streams.out.subject("large", 0))
        await backpressure.refresh()

    async with backpressure_on(streams) as backpressure, anyio.create_task_group() as tasks:
        tasks.start_soon(clean)
        assert await backpressure.refusal("large") is None


@pytest.mark.parametrize(("when_full", "goes_on"), [("drop-events", True), ("refuse", False)])
async def test_the_pause_goes_on_while_the_cleaner_makes_room(streams, monkeypatch, when_full, goes_on):
    monkeypatch.setattr("headrace.pipeline.requests.backpressure._PAUSE_S", 60)
    monkeypatch.setattr("headrace.pipeline.requests.backpressure._DELETES_TO_PAUSE_AGAIN", 1)
    streams.when_full, backpressure = when_full, Backpressure(streams)
    await fill(streams, "out", 0.92)
    await backpressure.refresh()
    backpressure._paused_at["out"] -= 120
    await backpressure.refresh()
    assert backpressure.has_room_for_endings()
    await streams.out.delete(await streams.out.add(streams.out.subject("t", "a"), b"ended"))
    await backpressure.refresh()
    assert backpressure.has_room_for_endings() != goes_on


async def test_a_workers_own_admissions_count_before_the_broker_reports_them(streams):
    async with backpressure_on(streams) as backpressure:
        half = (await streams.use())["jobs"].max_bytes // 2
        assert await backpressure.refusal("t", half) is None
        assert (await backpressure.refusal("t", 2 * half)).code == "too_large"
        backpressure.reserve("t", half)
        assert ((await backpressure.refusal("t", half)).code, backpressure.queued("t")) == ("overloaded", 1)
        await backpressure.refresh()
        assert (await backpressure.refusal("t", half), backpressure.queued("t")) == (None, 0)


@pytest.mark.parametrize(("size", "code"), [(2**19, "overloaded"), (2**21, "too_large")])
async def test_a_result_that_does_not_fit_becomes_an_error(streams, monkeypatch, size, code):
    monkeypatch.setattr("headrace.pipeline.broker.room._LARGE_HOLDER_WAITS_S", 0)
    await fill(streams, "results", 0.9)
    await EventWriter(streams, HEADER).end(result("stop").model_copy(update={"message": Message(content="x" * size)}))
    assert await stored_in(streams.out, "type", "code") == [("error", code)]
    assert Result.model_validate_json((await streams.results.last(streams.results.subject("t", "a"))).data).error


async def test_a_refusal_is_told_even_if_its_result_cannot_be_stored(streams, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.requests.events._REFUSAL_WAITS_S", 0)
    await streams.results.api("UPDATE", (await streams.results.info())["config"] | {"max_bytes": 100})
    refusal = result("error").model_copy(update={"error": failure("overloaded", "admission", "Full.")})
    await EventWriter(streams, HEADER).end(refusal)
    assert await stored_in(streams.out, "code") == [("overloaded",)]


async def test_a_tenants_queue_counts_each_request_once(streams):
    for stage, tenant in (("compile", "one"), ("decode", "one"), ("detokenize", "one"), ("decode", "two")):
        await streams.work.add(streams.connection.subjects.work(stage, None, 1, tenant), b"{}")
    await (backpressure := Backpressure(streams)).refresh()
    assert [backpressure.queued(tenant) for tenant in ("one", "two", "three")] == [2, 1, 0]


async def test_a_step_that_crashes_twice_by_itself_is_a_poison_request(streams):
    # A crashed worker never leaves its step, so these stay entered until the end.
    steps = [Quarantine(streams.jobs, "admission").around("admit", "r", attempt) for attempt in range(1, 6)]
    markers = []
    for step in steps[:4]:
        await step.__aenter__()
        markers.append(await stored_in(streams.jobs, "deaths"))
    assert markers == [[], [], [(0,)], [(0,), (1,)]]
    with pytest.raises(RequestError) as raised:
        await steps[4].__aenter__()
    assert (raised.value.failure.code, raised.value.failure.stage) == ("internal", "admission")
    for step in steps[:4]:
        await step.__aexit__(None, None, None)


async def test_a_quarantined_step_holds_back_the_others_and_leaves_no_marker(streams):
    quarantine, order = Quarantine(streams.jobs, "admission"), []

    async def healthy():
        async with quarantine.around("admit", "healthy", 1):
            order.append("healthy")

    async with anyio.create_task_group() as tasks, quarantine.around("admit", "r", 3):
        tasks.start_soon(healthy)
        assert await stored_in(streams.jobs, "deaths") == [(0,)]
        order.append("quarantined")
    assert (order, await stored_in(streams.jobs)) == (["quarantined", "healthy"], [])


async def test_a_marker_is_deleted_however_long_the_broker_takes(streams, monkeypatch):
    delete, outages = streams.jobs.delete_subject, [anyio.sleep_forever]

    async def delete_after_an_outage(subject):
        await (outages.pop()() if outages else delete(subject))

    monkeypatch.setattr(streams.jobs, "delete_subject", delete_after_an_outage)
    async with Quarantine(streams.jobs, "admission").around("admit", "r", 3):
        assert await stored_in(streams.jobs, "deaths") == [(0,)]
    assert await stored_in(streams.jobs) == []


async def test_a_worker_that_wakes_after_its_request_was_cleaned_away_writes_no_event(streams):
    log = RequestLog(streams, model="m", events_retention_s=60, log_retention_s=60)
    job = Job(prompt=(1,), sampling=Sampling(max_tokens=1)).model_copy(update={"constraint": "any"})
    worker = CompileWorker.__new__(CompileWorker)
    worker.streams, worker.request_log, worker.enqueue = streams, log, AsyncMock()
    worker.load_job, worker._compile = AsyncMock(return_value=job), AsyncMock(return_value=GRAMMAR)
    header = HEADER.model_copy(update={"received_at": time.time()})
    item = WorkItem(
        ticket=header, fingerprint="", job=(), timer=await streams.timers.add(streams.timers.subject(1), b"")
    )
    await worker._compile_job(item)
    assert [await stored_in(stream) for stream in (streams.out, streams.results, streams.jobs)] == [[], [], []]
    await log.open(header, None)
    await worker._compile_job(item)
    assert await stored_in(streams.out, "type") == [("accepted",)]
    worker.enqueue.assert_awaited_once()
