"""When a decode worker looks at the items that prefer another."""

import random

import pytest

from headrace.pipeline.broker import partitions
from headrace.pipeline.broker.partitions import DecodePartitions
from support.streams import streams_on


@pytest.fixture
async def work(broker_url):
    async with streams_on(broker_url) as streams:
        yield streams.work


async def add(work, worker):
    await work.add(subject := work.connection.subjects.routed(worker, 1, "t"), b"{}")
    return subject


async def scanned(own):
    return {partition.subject for partition in await own.scan()}


async def test_the_preferred_worker_is_woken_and_the_others_wait_out_one_head_start(work):
    own, mine, theirs = DecodePartitions(work, None, "a"), await add(work, "a"), await add(work, "b")
    own._HEAD_START_S = 60
    assert own.on_notification(mine, 1).subject == mine
    assert own.on_notification(theirs, 2) is None
    assert await scanned(own) == {mine}
    own._notified_at[theirs] -= 61
    own.on_notification(theirs, 3)  # A later item does not prolong the first one's wait.
    assert await scanned(own) == {mine, theirs}


async def test_a_worker_samples_the_others_partitions_until_it_gets_an_item_from_one(work, monkeypatch):
    monkeypatch.setattr(partitions, "random", random.Random(0))
    own, everything = DecodePartitions(work, None, "a"), {await add(work, f"w{number}") for number in range(40)}
    own._THOROUGH_S = 0
    assert await scanned(own) == everything
    assert 0 < len(await scanned(own) | await scanned(own)) < 10
    own._THOROUGH_S = 60
    own.note_delivery(min(everything))
    assert await scanned(own) == everything
