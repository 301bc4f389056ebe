"""A full decode worker makes room for an urgent request, and for another tenant's."""

from support import faults
from support.cluster import Cluster
from support.wire import wire_to

STORY = {"prompt": "story", "max_tokens": 400, "temperature": 100, "ignore_eos": True}


async def test_the_displaced_go_on_with_the_same_text(broker_url, tiny_model, tmp_path):
    settings = {"load_model": faults.dawdling_model, "data_dir": tmp_path, "drafts": False, "max_num_seqs": 2}
    with Cluster(broker_url, tiny_model, **settings) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            bodies = [STORY | {"seed": seed, "priority": 1} for seed in range(3)]
            running = [await wire.submit(body) for body in bodies[:2]]
            for id in running:
                await wire.seen(id, "content")
            queued = await wire.submit(bodies[2])
            for tenant, priority in (("default", -1), ("default", 0), ("other", 1)):
                await wire.ask(STORY | {"max_tokens": 2, "priority": priority}, tenant=tenant)
            assert not any([await wire.stored("results", id) for id in running])
            assert [record["type"] for record in await wire.stored("tokens", queued)] == ["open"]

            (tmp_path / "hurry").touch()
            texts = [(await wire.answer(id)).text() for id in running]
            assert texts == [(await wire.ask(body)).text() for body in bodies[:2]]


async def test_one_tenants_urgent_backlog_does_not_hold_up_another_tenant(broker_url, tiny_model, tmp_path):
    settings = {"load_model": faults.dawdling_model, "data_dir": tmp_path, "drafts": False, "max_num_seqs": 2}
    with Cluster(broker_url, tiny_model, **settings) as cluster:
        cluster.start_all("admission", "decode", "detokenize")
        async with wire_to(cluster) as wire:
            urgent = [await wire.submit(STORY | {"priority": -1}) for _ in range(2)]
            for id in urgent:
                await wire.seen(id, "content")
            urgent += [await wire.submit(STORY | {"priority": -1}) for _ in range(4)]
            for priority in (0, 1):
                await wire.ask(STORY | {"max_tokens": 2, "priority": priority}, tenant="other")
            assert not any([await wire.stored("results", id) for id in urgent])
