"""Checks what docs/upgrading.md says that release 1 does with records from a later version. It writes no file."""

import json
import tempfile

import anyio

from support.broker import Broker
from support.wire import eventually, wire_to
from upgrade import snapshot
from upgrade.on_release_1.write_data import chat, deploy

BODY = chat(1, max_tokens=5)


async def rewrite(wire, id, *, job=None, item=None):
    """Replace a request's job and its item in decode's queue, as a later admission stage might have written them."""
    jetstream, work = wire.client.jetstream(), "llm.work.decode.any.1.default"
    await wire.submit(BODY, id)
    await wire.seen(id, "accepted")
    await anyio.sleep(0.5)
    queued = await jetstream.get_last_msg("LLM_WORK", work)
    fields = json.loads(queued.data)
    assert fields["ticket"]["id"] == id
    stored_job = json.loads((await jetstream.get_msg("LLM_JOBS", fields["job"][0])).data)
    receipt = await jetstream.publish(f"llm.job.default.{id}", json.dumps(stored_job | (job or {})).encode())
    await jetstream.delete_msg("LLM_WORK", queued.seq)
    await jetstream.publish(work, json.dumps(fields | {"job": [receipt.seq]} | (item or {})).encode())
    return fields["ticket"]["run"]


async def main(folder):
    with Broker(folder) as broker, deploy(broker.url, prefix="llm", lease=1, log_level="error") as cluster:
        stages = cluster.start_all("admission", "detokenize")
        async with wire_to(cluster) as wire:
            jetstream = wire.client.jetstream()
            await rewrite(wire, "field", job={"new": 1}, item={"new": 1})
            await rewrite(wire, "version", job={"v": 2}, item={"v": 2})
            await rewrite(wire, "fingerprint", item={"fingerprint": "another"})
            await rewrite(wire, "value", job={"turn": {"start": "new"}})
            run = await rewrite(wire, "type")
            await jetstream.publish("llm.log.tokens.default.type", json.dumps({"type": "new", "run": run}).encode())
            stages["decode"] = cluster.start("decode")

            for id in ("field", "version"):
                assert (await wire.answer(id)).ending["finish_reason"] == "length"
            print("an unknown field, or a higher `v` on a job or an item: served as if it were not there")
            for id in ("fingerprint", "value"):
                answer = await wire.answer(id)
                assert (answer.ending["code"], answer.ending["retryable"], answer.text()) == ("internal", True, "")
            print("another fingerprint, or an unknown value of an enumeration in a job: a retryable `internal` error")
            ending = (await wire.ask(BODY | {"new": 1})).ending
            assert (ending["code"], ending["param"]) == ("invalid_request", "new")
            print("an unknown field in a request's body: `invalid_request`")

            await wire.cancel("type")

            async def is_offered_again():
                consumers = (await snapshot.api(wire.client, "CONSUMER.LIST.LLM_CANCELS"))["consumers"]
                return any(consumer["delivered"]["consumer_seq"] >= 3 for consumer in consumers)

            await eventually(is_offered_again, "the cancel to fail twice")
            assert not await wire.stored("results", "type")
            assert (await wire.control("status"))["queues"]["decode"] == 1
            print("an unknown type at the end of a log: neither served nor ended, even by a cancel")

            record = json.loads((await jetstream.get_last_msg("LLM_DEPLOYMENT", "llm.deployment.record")).data)
            await jetstream.publish("llm.deployment.record", json.dumps(record | {"v": 2}).encode())
            assert all(stage.wait() not in (0, None) for stage in stages.values())
            print("a higher `v` on the deployment's record: every stage exits")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, scratch)
