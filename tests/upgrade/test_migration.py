"""Release 1's streams get today's limits in place, and lose nothing by it."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.consumers import delete_abandoned
from headrace.pipeline.broker.layout import Storage, Streams
from headrace.pipeline.broker.shares import limits_for
from headrace.pipeline.storage.cleaner import Cleaning
from headrace.schemas.subjects import Subjects
from support.broker import Broker
from support.streams import finish, header_of, ids_in
from support.wire import wire_to
from upgrade import snapshot

SAVED = json.loads((Path(__file__).with_name("release_1") / "broker.json").read_text())
TOTAL_BYTES = sum(config["max_bytes"] for config in SAVED["streams"] if config["name"] != "LLM_DEPLOYMENT")


@pytest.fixture
async def streams(tmp_path):
    with Broker(tmp_path) as broker:
        async with wire_to(SimpleNamespace(url=broker.url, prefix="llm")) as wire:
            await snapshot.restore(wire.client, SAVED, downtime_s=0)
        async with connect(Auth(broker.url), Subjects("llm"), name="test") as connection:
            streams = Streams(connection)
            # A stage does this first. Its flags are not the deployment's, and must not size the stream that it adds.
            await streams.create(Storage(2**20, 60, 60, 1), replace=False)
            yield streams


async def limits_of(streams):
    return {kind: use.max_bytes for kind, use in (await streams.use()).items()}


async def set_limit(stream, max_bytes):
    await stream.api("UPDATE", (await stream.info())["config"] | {"max_bytes": int(max_bytes)})


async def test_the_same_total_is_divided_anew_with_every_message_kept(streams):
    before = {kind: info["state"]["messages"] for kind, info in (await streams.infos()).items()}
    assert await streams.migrate() == {}
    assert {kind: info["state"]["messages"] for kind, info in (await streams.infos()).items()} == before
    todays = limits_for(TOTAL_BYTES)
    assert await limits_of(streams) == pytest.approx({kind: todays[kind] for kind in before}, abs=100)


async def test_the_new_stream_keeps_things_as_long_as_the_results(streams):
    assert await streams.retention_s("objects") == await streams.retention_s("results") != 60


async def test_an_operators_own_limit_stops_the_migration(streams):
    await set_limit(streams.out, 123_456_789)
    before = await limits_of(streams)
    await streams.migrate()
    assert await limits_of(streams) == before


@pytest.mark.parametrize("drops_events", [True, False])
async def test_a_limit_is_lowered_only_once_the_stream_fits_it(streams, drops_events):
    for kind, limit in (await limits_of(streams)).items():
        await set_limit(streams.by_kind[kind], limit * 2**23 / TOTAL_BYTES)
    before, unfinished = await limits_of(streams), await ids_in(streams.jobs)
    for number in range(8):
        await finish(streams, header_of(f"large{number}"), "x" * (before["out"] // 11), answer="short")
    results, cleaning = await ids_in(streams.results), Cleaning(streams, drops_events)
    for _ in range(4):
        await cleaning.step()
    assert await limits_of(streams) == before

    assert (await streams.migrate() == {}) == drops_events
    assert ((await limits_of(streams))["results"] > before["results"]) == drops_events
    assert ("large0" in await ids_in(streams.out)) != drops_events
    assert await ids_in(streams.results) == results
    assert "cut-in-json-40" in set(unfinished) & set(await ids_in(streams.out)) & set(await ids_in(streams.tokens))


async def test_idle_tenants_consumers_are_deleted_and_those_with_a_lease_stay(streams):
    async def names():
        return sorted((await streams.connection.api("CONSUMER.NAMES.LLM_WORK"))["consumers"])

    saved = {each["config"]["durable_name"]: each for each in SAVED["consumers"] if each["stream"] == "LLM_WORK"}
    leased = sorted(name for name, each in saved.items() if each["leased"])
    assert 0 < len(leased) < len(saved)
    await delete_abandoned(streams.work, 3600)
    assert await names() == sorted(saved)
    await delete_abandoned(streams.work, 0)
    assert await names() == leased
