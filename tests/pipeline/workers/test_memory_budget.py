"""Which of a tenant's jobs a worker loads."""

from contextlib import ExitStack

import pytest

from headrace.pipeline.broker.fair_scheduler import Partition
from headrace.pipeline.workers.memory_budget import MemoryBudget
from headrace.schemas.work import RequestHeader, WorkItem

URGENT, NORMAL, LOW = range(3)


class Jobs:
    def __init__(self, places=0):
        self.budget, self.reservations, self._exits = MemoryBudget(places), {}, {}

    def add(self, name, mebibytes, priority_class=NORMAL, tenant="t"):
        names = {"tenant": tenant, "id": name, "run": name, "request_sha256": ""}
        header = RequestHeader(received_at=0, deadline=0, band=priority_class, **names)
        item = WorkItem(ticket=header, fingerprint="", job=(), job_memory=mebibytes * 2**20)
        self._exits[name] = ExitStack()
        self.reservations[name] = self._exits[name].enter_context(self.budget.reserve(item))

    def end(self, name):
        del self.reservations[name]
        self._exits.pop(name).close()

    def loaded(self):
        return "".join(name for name, each in self.reservations.items() if each.granted.is_set())


async def test_jobs_are_loaded_in_order_as_far_as_they_fit_and_other_tenants_do_not_wait():
    jobs = Jobs()
    for name, size in (("a", 60), ("b", 60), ("c", 60), ("d", 1)):
        jobs.add(name, size)
    jobs.add("x", 100, tenant="other")
    assert jobs.loaded() == "abx"
    jobs.end("c")
    assert jobs.loaded() == "abdx"
    for name in "abdx":
        jobs.end(name)
    assert jobs.budget._tenants == {}


async def test_a_job_over_the_whole_budget_is_loaded_alone():
    jobs = Jobs()
    for name, size in (("a", 1), ("b", 500), ("c", 1)):
        jobs.add(name, size)
    for name in "abc":
        assert jobs.loaded() == name
        jobs.end(name)


async def test_urgent_jobs_do_not_wait_for_the_others():
    jobs = Jobs()
    jobs.add("a", 127)
    jobs.add("b", 10)
    jobs.add("c", 10, URGENT)
    jobs.add("d", 10, URGENT)
    jobs.add("e", 100, URGENT)
    assert jobs.loaded() == "acd"
    assert not jobs.budget.has_room(Partition(URGENT, "work.t"))
    jobs.end("c")
    jobs.end("d")
    assert jobs.loaded() == "ae"
    rooms = [jobs.budget.has_room(Partition(each, "work.t")) for each in (URGENT, NORMAL, LOW)]
    assert (rooms, jobs.budget.has_room(Partition(LOW, "work.other"))) == ([True, False, False], True)


@pytest.mark.parametrize(("places", "loaded"), [(2, 2), (64, 2), (256, 10)])
async def test_the_budget_grows_with_the_workers_places(places, loaded):
    jobs = Jobs(places)
    for name in "abcdefghijkl":
        jobs.add(name, 50)
    assert len(jobs.loaded()) == loaded


async def test_a_suspended_job_counts_again_at_once():
    jobs = Jobs()
    jobs.add("a", 100)
    jobs.add("b", 100)
    with jobs.budget.suspended(jobs.reservations["a"]):
        assert jobs.loaded() == "ab"
    jobs.add("c", 100)
    jobs.end("b")
    assert jobs.loaded() == "a"
    jobs.end("a")
    assert jobs.loaded() == "c"
