"""What the cleaner deletes, and what it must leave, on a real broker."""

import time
from types import SimpleNamespace

import anyio
import pytest
from prometheus_client import REGISTRY

from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.requests.events import EventWriter
from headrace.pipeline.storage import cleaner, early_cancels, sweep
from headrace.pipeline.storage.cleaner import Cleaner, Cleaning
from headrace.schemas.errors import failure
from headrace.schemas.events import Usage
from headrace.schemas.results import Message
from headrace.schemas.tokens import Tokens
from support.streams import RETENTION_S, finish, header_of, held_by, ids_in, request_log_of, start, streams_on
from support.wire import eventually


@pytest.fixture
async def streams(broker_url, monkeypatch):
    monkeypatch.setattr(cleaner, "_GRACE_S", 0)
    monkeypatch.setattr(sweep, "_RETRY_DELAYS_S", (0,) * 100)
    async with streams_on(broker_url, 2**20) as streams:
        yield streams


def cleaning_of(streams, *, drops_events=True):
    cleaning = Cleaning(streams, drops_events)

    async def clean():
        for _ in range(4):
            await cleaning.step()

    return clean


def evicted(what):
    return REGISTRY.get_sample_value("headrace_evicted_requests_total", {"what": what}) or 0


async def limit_of(stream):
    return (await stream.info())["config"]["max_bytes"]


async def test_a_log_goes_only_once_its_terminal_event_is_stored(streams):
    request_log, clean, untold = request_log_of(streams), cleaning_of(streams), header_of("untold")
    await start(streams, header_of("running"), "a")
    await start(streams, untold, "a")
    await request_log.end(untold, "reaper")  # Detokenize has yet to write the ending.
    await finish(streams, header_of("ended"))
    await request_log.cancel("t", "early")
    await clean()
    assert await ids_in(streams.tokens) == ["early", "running", "untold"]
    assert await ids_in(streams.out) == ["ended", "running", "untold"]

    await (events := EventWriter(streams, untold)).catch_up()
    await events.end(request_log.result(untold, None, "cancelled", None, Usage(), Message(content="a")))
    await clean()
    assert await ids_in(streams.tokens) == ["early", "running"]


async def test_a_log_that_outlives_its_events_stays_until_it_has_a_result(streams, monkeypatch):
    monkeypatch.setattr("headrace.pipeline.storage.rules._SETTLED_S", 0)
    request_log, untold = request_log_of(streams), header_of("untold")
    await start(streams, untold, "a")
    await request_log.end(untold, "reaper")
    await finish(streams, header_of("ended"))
    await streams.out.purge(streams.out.subject(">"))
    later = time.time() + 1.1 * RETENTION_S
    monkeypatch.setattr("headrace.pipeline.storage.rules.time", SimpleNamespace(time=lambda: later))
    await cleaning_of(streams)()
    assert await ids_in(streams.tokens) == ["untold"]


async def test_a_log_whose_start_the_cleaner_had_to_forget_goes_whole(streams, monkeypatch):
    monkeypatch.setattr(sweep, "_MAX_UNFINISHED", 0)
    await finish(streams, header_of("a"))
    await cleaning_of(streams)()
    assert await held_by(streams.tokens) == []


async def test_a_deleted_log_still_fences_its_owner_and_keeps_its_id_used(streams):
    request_log, header = request_log_of(streams), header_of("a")
    frozen = await start(streams, header, "text")
    await request_log.end(header, "detokenize", failure("internal", "detokenize", "Failed."))
    await cleaning_of(streams)()
    await streams.out.purge(streams.out.subject(">"))

    assert not await request_log.append(request_log.subject(header), frozen, Tokens(run="a", owner="w", ids=(2,)))
    assert await request_log.open(header, None) is None  # A redelivery.
    assert await request_log.open(header_of("a", run="retry"), None) is None
    await request_log.cancel("t", "a")
    assert await held_by(streams.tokens) == await held_by(streams.out) == []
    assert len(await held_by(streams.results)) == 1
    assert await request_log.open(header_of("a", -RETENTION_S - 1, run="after the retention"), None)


@pytest.mark.parametrize(("drops_events", "gone"), [(True, ["0", "1"]), (False, [])])
async def test_pressure_removes_the_oldest_ended_requests_events_and_no_result(streams, caplog, drops_events, gone):
    text, before, ended = "x" * int(0.09 * await limit_of(streams.out)), evicted("events"), list("0123456")
    await start(streams, header_of("running"), text)
    for id in ended:
        await finish(streams, header_of(id), text, answer="short")
    await cleaning_of(streams, drops_events=drops_events)()
    assert await ids_in(streams.out) == [*(id for id in ended if id not in gone), "running"]
    assert await ids_in(streams.results) == ended
    assert evicted("events") - before == len(gone)
    assert ("removed the events of 2 ended requests" in caplog.text) == drops_events


async def test_one_stage_that_says_refuse_keeps_every_cleaner_from_dropping_events(streams):
    cleaners = [Cleaner(streams, "a"), Cleaner(Streams(streams.connection, "refuse"), "b")]
    assert cleaners[0]._role() is True

    async def roles_once_they_have_met():
        return all(len(each._peers) == 2 for each in cleaners) and [each._role() for each in cleaners]

    async with anyio.create_task_group() as tasks:
        for each in cleaners:
            tasks.start_soon(each.serve, anyio.lowlevel.checkpoint)
        assert await eventually(roles_once_they_have_met, "the cleaners to hear each other") == [False, None]
        tasks.cancel_scope.cancel()


async def test_sequences_that_were_read_before_a_stream_went_back_are_not_deleted_afterwards(streams, monkeypatch):
    monkeypatch.setattr(cleaner, "_GRACE_S", 3600)
    await finish(streams, header_of("ended"))
    await (cleaning := Cleaning(streams, drops_events=True)).step()
    config = (await streams.tokens.info())["config"]
    await streams.tokens.api("DELETE")
    await streams.tokens.api("CREATE", config)
    await start(streams, header_of("running"), "text")
    monkeypatch.setattr(cleaner, "_GRACE_S", 0)
    await cleaning.step()
    assert [record["type"] for record in await held_by(streams.tokens)] == ["open", "claim", "tokens"]


async def test_refusals_cannot_fill_the_results_stream(streams):
    request_log, limit = request_log_of(streams), await limit_of(streams.results)
    await finish(streams, header_of("answered"), answer="x" * int(0.8 * limit))
    await request_log.open(header_of("invalid"), None, failure("invalid_request", "admission", "Wrong."))
    for number in range(10):
        refusal = failure("overloaded", "admission", "Full.")
        await request_log.open(header_of(f"refused{number}"), {"pad": "x" * (limit // 100)}, refusal)
    await cleaning_of(streams)()
    left = await ids_in(streams.results)
    assert {"answered", "invalid", "refused9"} <= set(left)
    assert "refused0" not in left
    assert await request_log.open(header_of("refused0", run="retry"), None) is None  # Its ending still stands.
    assert (await streams.results.info())["state"]["bytes"] < 0.85 * limit


async def test_cancels_that_wait_are_bounded_at_the_cost_of_the_tenant_with_the_most(streams, monkeypatch):
    monkeypatch.setattr(early_cancels, "_MAX_KEPT", 3)
    request_log = request_log_of(streams)
    await request_log.cancel("quiet", "quiet")
    await streams.requests.add(streams.requests.subject("loud", "0"), b"{}")
    for number in range(9):
        await request_log.cancel("loud", str(number))
    await cleaning_of(streams)()
    assert await ids_in(streams.tokens) == ["0", "7", "8", "quiet"]  # The request "0" waits for admission.
