from headrace.pipeline.broker.fair_scheduler import FairScheduler, Partition


def test_a_partition_keeps_its_position_and_room_is_shared():
    scheduler, urgent, one, two = FairScheduler(), Partition(0, "urgent"), Partition(1, "one"), Partition(1, "two")
    for partition in (one, two, one, urgent):
        scheduler.add(partition)
    assert [scheduler.take(8) for _ in range(3)] == [(urgent, 8), (one, 4), (two, 8)]
    assert not scheduler


def test_a_tenant_gains_no_share_by_having_a_partition_for_each_worker():
    held, routed, other = (Partition(1, f"llm.work.decode.{end}") for end in ("any.1.a", "to-w.1.a", "any.1.b"))
    scheduler = FairScheduler()
    for partition in (routed, other):
        scheduler.add(partition)
    assert scheduler.next({held: 3, other: 2}) == other
