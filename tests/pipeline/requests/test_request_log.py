"""Endings in the windows that a random fault seldom hits, set up step by step against a real broker."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio

from headrace.pipeline.broker.timers import Timers
from headrace.pipeline.requests.events import EventWriter
from headrace.pipeline.requests.state import LogStatus
from headrace.pipeline.workers.reaper import Reaper
from headrace.schemas.errors import internal_error
from headrace.schemas.events import Accepted, Content, Reasoning, Usage
from headrace.schemas.results import Message
from headrace.schemas.tokens import Claim, ReasoningEnded, Tokens
from support.streams import RETENTION_S, header_of, held_by, request_log_of, streams_on
from support.wire import eventually


@asynccontextmanager
async def deployment(url):
    async with streams_on(url) as streams:
        yield streams, request_log_of(streams)


async def age_out(*streams):
    for stream in streams:
        await stream.connection.api(f"STREAM.PURGE.{stream.name}")


async def test_a_result_that_has_aged_out_before_its_events_is_not_stored_again(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        header = header_of("a")
        await request_log.open(header, None)
        await request_log.end(header, "reaper")
        await age_out(streams.results)
        await request_log.end(header, "reaper")
        assert (len(await held_by(streams.out)), await held_by(streams.results)) == (1, [])


async def test_a_log_that_is_missing_because_a_purge_is_under_way_gets_no_ending(broker_url, monkeypatch):
    async with deployment(broker_url) as (streams, request_log):
        header, get_parts = header_of("a"), streams.jobs.get_parts
        job = await streams.jobs.put_parts(streams.jobs.subject(header.tenant, header.id), b"job")

        async def get_parts_and_purge(*arguments):
            found = await get_parts(*arguments)
            await age_out(streams.jobs)
            return found

        monkeypatch.setattr(streams.jobs, "get_parts", get_parts_and_purge)
        await request_log.end(header, "decode", internal_error("decode"), job=job)
        assert await held_by(streams.out) == await held_by(streams.results) == []


async def test_a_request_that_detokenize_gives_up_keeps_its_text_in_the_result(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        header = header_of("a")
        await request_log.open(header, None)
        events = EventWriter(streams, header)
        for event in (Accepted(prompt_tokens=1), Reasoning(text="hm"), Content(text="a"), Content(text="b")):
            await events.emit([event])
        await request_log.end(header, "detokenize", internal_error("detokenize"))
        (result,) = await held_by(streams.results)
        assert (result["message"]["reasoning"], result["message"]["content"]) == ("hm", "ab")


async def test_a_result_gets_its_terminal_event_although_the_log_is_lost(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        headers = [header_of(id, 2 * RETENTION_S) for id in ("lost", "events-removed", "id-used-again")]
        for header in headers:
            if header.id != "events-removed":
                await EventWriter(streams, header).accept(Accepted(prompt_tokens=1))
            result = request_log.result(header, None, "length", None, Usage(), Message())
            if header.id == "id-used-again":
                result = result.model_copy(update={"finished_at": result.received_at})
            await streams.results.add(streams.results.subject(header.tenant, header.id), result.encode())
        for header in 2 * headers:
            await request_log.end_without_log(header, ())
        events = [(event["id"], event.get("finish_reason")) for event in await held_by(streams.out)]
        assert events == [("lost", None), ("id-used-again", None), ("lost", "length")]
        assert len(await held_by(streams.results)) == 3


async def test_a_request_that_outlives_its_log_is_ended_unless_it_had_ended(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        cancelled, waiting = header_of("cancelled", 2 * RETENTION_S), header_of("waiting", 2 * RETENTION_S)
        for header in (cancelled, waiting):
            await request_log.open(header, None)
        await request_log.end(cancelled, "reaper")
        await age_out(streams.tokens, streams.out)
        for header in (cancelled, waiting, waiting):
            await request_log.end(header, "reaper")
        assert [(event["id"], event.get("code")) for event in await held_by(streams.out)] == [("waiting", "timeout")]
        assert [result["id"] for result in await held_by(streams.results)] == ["cancelled", "waiting"]


@asynccontextmanager
async def reaping(streams, request_log):
    startup = SimpleNamespace(settings=SimpleNamespace(lease=6))
    context = SimpleNamespace(request_log=request_log, streams=streams, timers=Timers(streams.timers), startup=startup)
    context.name = "reaper"
    async with anyio.create_task_group() as tasks:
        await tasks.start(Reaper(context).serve)
        yield
        tasks.cancel_scope.cancel()


async def test_a_timer_left_from_before_a_long_outage_ends_nothing_again(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        await Timers(streams.timers).set(header_of("long-forgotten", 2 * RETENTION_S))

        async def has_fired():
            return not await held_by(streams.timers)

        async with reaping(streams, request_log):
            await eventually(has_fired, "the timer")
        assert await held_by(streams.out) == await held_by(streams.results) == []


async def test_timers_that_cannot_be_parsed_are_set_aside_and_stop_no_other(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        late = header_of("late", 61)
        await streams.timers.add(streams.timers.subject(0), b"unreadable")
        await streams.timers.add(streams.timers.subject("never"), b"{}")
        await request_log.open(late, None)
        await Timers(streams.timers).set(late)
        async with reaping(streams, request_log):
            (ending,) = await eventually(lambda: held_by(streams.out), "the timeout")

            async def none_is_left():
                return not (await streams.timers.info())["state"]["messages"]

            await eventually(none_is_left, "the timers to go")
        assert ending["code"] == "timeout"
        copies = {stored.data async for stored in streams.jobs.read(streams.jobs.subject("~aside", ">"))}
        assert copies == {b"unreadable", b"{}"}


async def test_an_early_ending_deletes_every_piece_of_the_job(broker_url):
    async with deployment(broker_url) as (streams, request_log):
        header = header_of("a")
        await request_log.open(header, None)
        await streams.jobs.put_parts(streams.jobs.subject("t", "a"), bytes(3 * 2**19))
        await request_log.cancel("t", "a")
        assert (await streams.jobs.info())["state"]["messages"] == 0


async def test_a_request_that_decode_has_is_not_admitted_again(broker_url):
    async with deployment(broker_url) as (_, request_log):
        header = header_of("a")
        assert await request_log.open(header, None)
        assert await request_log.open(header, None)
        state, _ = await request_log.read(header)
        assert await request_log.append(request_log.subject(header), state, Claim(run=header.run, owner="o", item=1))
        assert not await request_log.open(header, None)


async def test_reading_a_log_joins_the_tokens_of_all_owners(broker_url):
    async with deployment(broker_url) as (_, request_log):
        header = header_of("a")
        await request_log.open(header, None)
        ended = ReasoningEnded(run="a", owner="one", reasoning_tokens=1, cause="marker")
        for owner, ids, more in (("one", (5, 6), [ended]), ("two", (7,), [])):
            state, _ = await request_log.read(header)
            for record in (Claim(run="a", owner=owner, item=1), Tokens(run="a", owner=owner, ids=ids), *more):
                assert await request_log.append(request_log.subject(header), state, record)
        state, tokens = await request_log.read(header)
        assert (tokens, state.reasoning_ends, state.status) == ([5, 6, 7], 1, LogStatus.CLAIMED)
