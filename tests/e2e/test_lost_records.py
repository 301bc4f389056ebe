"""The broker loses what it acknowledged of a request's log, as a cluster of nats-server 2.9 can. The caller is told."""

import json
import signal
from functools import partial

import anyio

from support import faults
from support.cluster import Cluster
from support.wire import eventually, wire_to

BODY = {"prompt": "story", "max_tokens": 30, "ignore_eos": True, "temperature": 0}
ENDLESS = BODY | {"max_tokens": 400}
# Each picks the records to lose from a finished log, by their types.
LOSSES = {
    "everything": lambda types: range(len(types)),
    "the-opening": lambda types: [types.index("open")],
    "the-first-tokens": lambda types: [types.index("tokens")],
    "the-last-tokens": lambda types: [types.index("end") - 1],
}


async def lose(wire, id, pick=LOSSES["everything"]):
    found, seq = [], 0
    while message := await wire._get("tokens", f"{wire.prefix}.log.tokens.default.{id}", after=seq):
        seq = message[0]
        found.append(message)
    for at in pick([record["type"] for _, record in found]):
        body = json.dumps({"seq": found[at][0], "no_erase": True}).encode()
        reply = await wire.client.request(f"$JS.API.STREAM.MSG.DELETE.{wire.prefix.upper()}_TOKENS", body, timeout=30)
        assert json.loads(reply.data)["success"]


async def logged(wire, id, kind, count=1):
    async def probe():
        return [record["type"] for record in await wire.stored("tokens", id)].count(kind) >= count

    await eventually(probe, f"a {kind} record of {id}")


async def check_a_loss_and_a_purge_during_admission(wire, folder):
    """Admission still has the request, so it begins again. A purged one leaves nothing behind."""
    jetstream, name = wire.client.jetstream(timeout=30), wire.prefix.upper()

    async def is_waiting():
        return (folder / "waiting").exists()

    (folder / "hurry").touch()
    for number, id in enumerate(("purged", "admitted-twice")):
        await wire.submit(BODY | {"prompt": [faults.POISON, 70 + number]}, id)
        await eventually(is_waiting, "admission to hold the request")
        if id == "purged":
            await jetstream.purge_stream(f"{name}_REQUESTS", subject=f"{wire.prefix}.requests.default.{id}")
        await lose(wire, id)
        (folder / "waiting").unlink()
    assert len((await wire.answer("admitted-twice")).text()) == 30

    async def has_no_job():
        return not await wire._get("jobs", f"{wire.prefix}.job.default.purged")

    await eventually(has_no_job, "the purged request's job to go")
    assert await wire.stored("out", "purged") == await wire.stored("results", "purged") == []


async def check_a_log_that_is_shorter_than_the_events(wire, cluster, detokenize):
    """It has no gap, because the request was cancelled after the loss. The result must still have the events' text."""
    await wire.seen(id := await wire.submit(ENDLESS, "shortened"), "content")
    detokenize.send(signal.SIGTERM)
    await anyio.to_thread.run_sync(detokenize.wait)
    await wire.cancel(id)
    await logged(wire, id, "end")
    opening, claim, *_, end = await wire.stored("tokens", id)
    await lose(wire, id)
    for record in (opening, claim, end):
        await wire._store(f"{wire.prefix}.log.tokens.default.{id}", json.dumps(record).encode())
    cluster.start("detokenize")
    answer = await wire.answer(id)
    assert answer.text()
    assert "The broker has lost" in answer.ending["message"]


async def test_a_request_whose_log_is_lost_or_has_a_gap_ends_with_an_error(broker_url, tiny_model, tmp_path):
    with Cluster(broker_url, tiny_model, load_model=faults.dawdling_model, data_dir=tmp_path, drafts=False) as cluster:
        cluster.start("admission", prepare=partial(faults.gate_admission, tmp_path))
        async with wire_to(cluster) as wire:
            await wire.seen(await wire.submit(BODY, "queued"), "accepted")
            await lose(wire, "queued")

            decode = cluster.start("decode")
            await logged(wire, await wire.submit(ENDLESS, "resumed"), "tokens", count=2)
            decode.send(signal.SIGTERM)
            await logged(wire, "resumed", "release")
            await lose(wire, "resumed", LOSSES["the-first-tokens"])

            (tmp_path / "hurry").touch()
            cluster.start("decode")
            for id in (*LOSSES, "whole"):
                await logged(wire, await wire.submit(BODY, id), "end")
            for id, pick in LOSSES.items():
                await lose(wire, id, pick)
            await logged(wire, "resumed", "end")
            assert [record["type"] for record in await wire.stored("tokens", "resumed")][-2:] == ["release", "end"]

            (tmp_path / "hurry").unlink()
            detokenize = cluster.start("detokenize")
            await wire.seen(await wire.submit(ENDLESS, "running"), "content")
            await wire.client.jetstream(timeout=30).purge_stream(
                f"{wire.prefix.upper()}_TOKENS", subject=f"{wire.prefix}.log.tokens.default.running"
            )

            whole = (await wire.answer("whole")).text()
            assert len(whole) == 30
            for id in ("queued", "resumed", "running", *LOSSES):
                answer = await wire.answer(id)
                assert (answer.ending.get("code"), answer.ending.get("retryable")) == ("internal", True), id
                assert "The broker has lost" in answer.ending["message"]
                assert whole.startswith(answer.text()[:30])

            await check_a_log_that_is_shorter_than_the_events(wire, cluster, detokenize)
            await check_a_loss_and_a_purge_during_admission(wire, tmp_path)
