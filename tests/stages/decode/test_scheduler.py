import random
import subprocess
import sys
from collections import Counter

import pytest

from headrace.stages.decode.scheduling.priority import DEFAULT_GROUP, Group, ahead_of
from headrace.stages.decode.scheduling.scheduler import Scheduler
from headrace.stages.decode.scheduling.sequence import Sequence
from headrace.stages.decode.scheduling.status import RequestStatus


class Bench:
    """Runs a scheduler over a cache whose entries name the scope and every token that they were computed from."""

    def __init__(self, *, page_size=4, page_count=64, step_tokens=16, max_num_seqs=16, prefix_caching=True):
        self.scheduler = Scheduler(
            page_size=page_size,
            page_count=page_count,
            step_tokens=step_tokens,
            max_num_seqs=max_num_seqs,
            prefix_caching=prefix_caching,
        )
        self.page_size = page_size
        self.cache = {}
        self.fed = 0

    def add(self, prompt, scope="", lookahead=(), group=DEFAULT_GROUP):
        """With `lookahead=None` the sequence stays blocked."""
        sequence = Sequence(list(prompt), scope, group)
        self.scheduler.add(sequence)
        if lookahead is not None:
            self.scheduler.unblock(sequence, list(lookahead))
        return sequence

    def step(self, new_tokens=lambda row: [0]):
        rows = self.scheduler.schedule()
        texts = {sequence: sequence.tokens[: row.start] + list(row.tokens) for sequence, row in rows.items()}
        for sequence, row in rows.items():
            self.fed += len(row.tokens)
            for position in range(row.start, len(texts[sequence])):
                self.cache[self.slot(row, position)] = sequence.scope, texts[sequence][: position + 1]
        for sequence, row in rows.items():
            for position in range(len(texts[sequence])):
                assert self.cache[self.slot(row, position)] == (sequence.scope, texts[sequence][: position + 1])
        for sequence, row in rows.items():
            if row.outputs:
                sequence.tokens += new_tokens(row)
            self.scheduler.complete(sequence, row)
        return rows

    def slot(self, row, position):
        return row.pages[position // self.page_size], position % self.page_size

    def first_token(self, sequence):
        steps = 0
        while len(sequence.tokens) == sequence.prompt_length:
            self.step()
            steps += 1
        return steps

    def check_pages(self):
        scheduler = self.scheduler
        held = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert len(held) + scheduler.pool.free == scheduler.pool.total
        assert not any(sequence.pages for sequence in scheduler.waiting)
        for sequence in scheduler.running:
            assert all(held[page] == 1 for page in sequence.pages[sequence.registered_pages :])


@pytest.mark.parametrize("seed", range(250))
def test_random_traffic_reads_the_right_pages_conserves_them_and_finishes(seed):
    rng = random.Random(seed)
    page_size, page_count, max_num_seqs = rng.choice([1, 2, 4]), rng.randint(6, 24), rng.randint(1, 6)
    bench = Bench(
        page_size=page_size,
        page_count=page_count,
        step_tokens=rng.choice([1, 3, 8, 64]),
        max_num_seqs=max_num_seqs,
        prefix_caching=seed % 5 > 0,
    )
    scheduler, goals, arrivals = bench.scheduler, {}, 20
    stems = [rng.choices(range(2), k=scheduler.capacity) for _ in range(2)]

    def some_of_the_drafts_and_one_more(row):
        drafts = list(row.tokens[len(row.tokens) - row.outputs + 1 :])
        return [] if rng.random() < 0.1 else [*drafts[: rng.randint(0, len(drafts))], rng.randrange(2)]

    for _ in range(20_000):
        while arrivals and rng.random() < 0.4:
            arrivals -= 1
            length = rng.randint(1, scheduler.capacity)
            prompt = [*rng.choice(stems)[: length - 1], rng.randrange(2)]
            group = Group(rng.randrange(3), rng.choice("xy")) if seed >= 150 else DEFAULT_GROUP
            goals[bench.add(prompt, rng.choice("ab"), None, group)] = rng.randint(length, scheduler.capacity)
        for sequence in goals:
            if sequence.status is RequestStatus.RUNNING:
                scheduler.block(sequence)
            if sequence.status is not RequestStatus.WAITING and rng.random() < 0.9:
                scheduler.unblock(sequence, rng.choices(range(2), k=rng.choice([0, 0, 3])))
        if rng.random() < 0.02:
            scheduler.schedule()
            scheduler.undo_step()
        else:
            bench.step(some_of_the_drafts_and_one_more)
        for sequence in [each for each, goal in goals.items() if len(each.tokens) > goal or rng.random() < 0.003]:
            scheduler.finish(sequence)
            del goals[sequence]
        bench.check_pages()
        assert len(scheduler.running) <= max_num_seqs
        assert {*scheduler.running, *scheduler.waiting} == set(goals)
        assert all(each.status.name.startswith("RUNNING") for each in scheduler.running)
        assert all(each.status.name.startswith("WAITING") for each in scheduler.waiting)
        if not goals and not arrivals:
            break
    assert not goals
    assert scheduler.pool.free == page_count


@pytest.mark.parametrize("step_tokens", [16, 30, 1000])
def test_a_burst_computes_its_common_start_once(step_tokens):
    bench = Bench(page_count=80, step_tokens=step_tokens)
    burst = [bench.add([*range(200), 1000 + number]) for number in range(8)]
    while burst:
        bench.step()
        for sequence in [each for each in burst if len(each.tokens) > 201]:
            bench.scheduler.finish(sequence)
            burst.remove(sequence)
    assert 208 <= bench.fed <= 220


@pytest.mark.parametrize(
    ("scope", "caching", "prompt", "cached"),
    [
        ("a", True, range(22), 20),
        ("a", True, range(20), 16),  # The last token is always fed, for its logits.
        ("a", True, [*range(9), 99, *range(10, 22)], 8),
        ("a", True, [99, *range(1, 22)], 0),
        ("b", True, range(22), 0),
        ("a", False, range(22), 0),
    ],
)
def test_a_finished_prompt_is_reused_for_equal_tokens_in_its_scope(scope, caching, prompt, cached):
    bench = Bench(prefix_caching=caching)
    first = bench.add(range(22), "a")
    bench.first_token(first)
    bench.scheduler.finish(first)
    second = bench.add(prompt, scope)
    bench.first_token(second)
    assert second.cached_tokens == cached


def test_a_prefix_is_evicted_from_its_end():
    bench = Bench(page_count=8)
    for prompt in (range(30), range(100, 114)):
        sequence = bench.add(prompt)
        bench.first_token(sequence)
        bench.scheduler.finish(sequence)
    again = bench.add(range(30))
    bench.first_token(again)
    assert again.cached_tokens == 16


def test_a_long_prompt_holds_up_neither_streams_nor_short_prompts():
    bench = Bench(page_count=200)
    stream = bench.add([7])
    long_ones = [bench.add(range(start, start + 300)) for start in (1000, 2000)]
    assert bench.first_token(bench.add(range(14))) <= 3
    before = len(stream.tokens)
    steps = bench.first_token(long_ones[0])
    assert len(stream.tokens) == before + steps


def test_the_newest_is_preempted_and_drafts_preempt_nobody():
    bench = Bench(page_count=6)
    older, newer = bench.add(range(6), lookahead=[5] * 20), bench.add(range(10, 16))
    while len(older.tokens) <= 12:
        bench.step()
        assert not bench.scheduler.preemptions
    while not bench.scheduler.preemptions:
        bench.step()
    assert list(bench.scheduler.running) == [older]
    assert list(bench.scheduler.waiting) == [newer]


URGENT, BULK = Group(0, "a"), Group(2, "a")


@pytest.mark.parametrize(
    ("limits", "prompt"),
    [({"max_num_seqs": 4}, 40), ({"page_count": 24}, 40), ({"page_count": 400}, 300)],
    ids=["every place taken", "every page taken", "long prefills"],
)
def test_an_urgent_sequence_waits_only_for_its_own_prefill(limits, prompt):
    bench = Bench(**limits)
    bulk = [bench.add(range(n * 1000, n * 1000 + (prompt if prompt > 40 else 16)), group=BULK) for n in range(1, 5)]
    for _ in range(6):
        bench.step()
    assert list(bench.scheduler.running) == bulk
    urgent = bench.add(range(36), group=URGENT)
    assert bench.first_token(urgent) <= 3
    assert bulk[0] in bench.scheduler.running
    bench.scheduler.finish(urgent)
    bench.step()
    assert not bench.scheduler.waiting or "page_count" in limits


def test_tenants_of_one_class_get_equal_shares_and_then_displace_nobody():
    bench = Bench(max_num_seqs=5, page_count=200)
    for tenant, shares in (("a", [5]), ("b", [2, 3]), ("c", [1, 2, 2])):
        for _ in range(6):
            bench.add([1], group=Group(1, tenant))
        bench.step()
        assert sorted(Counter(each.group for each in bench.scheduler.running).values()) == shares
    bench.add([1], group=Group(2, "d"))
    for _ in range(20):
        bench.step()
    assert bench.scheduler.preemptions == 3


@pytest.mark.parametrize("limits", [{"max_num_seqs": 2}, {"max_num_seqs": 8}, {"page_count": 40}])
@pytest.mark.parametrize("other_class", [1, 2])
def test_one_tenants_urgent_requests_leave_another_tenant_one_place(limits, other_class):
    bench = Bench(**{"page_count": 400} | limits)
    for number in range(1, 30):
        bench.add(range(number * 1000, number * 1000 + 40), group=URGENT)
    bench.step()
    first, second = (bench.add(range(start, start + 12), group=Group(other_class, "b")) for start in (0, 100))
    for _ in range(4):
        bench.step()
    assert len(first.tokens) > first.prompt_length
    assert (first in bench.scheduler.running, second in bench.scheduler.running) == (True, False)
    assert bench.scheduler.preemptions <= 1


def test_nobody_is_displaced_for_a_sequence_that_would_still_not_fit():
    bench = Bench(page_count=16)
    bench.add(range(30), group=URGENT)
    bench.add([1], group=BULK)
    bench.step()
    bench.add(range(100, 140), group=URGENT)
    bench.step()
    assert (len(bench.scheduler.waiting), bench.scheduler.preemptions) == (1, 0)


def test_a_newcomer_is_behind_more_urgent_classes_and_each_tenants_equal_share():
    held = {Group(0, "a"): 2, Group(1, "a"): 9, Group(1, "b"): 3, Group(2, "c"): 50}
    newcomers = [Group(0, "b"), Group(1, "c"), Group(1, "b"), Group(1, "a"), Group(2, "c")]
    assert [ahead_of(each, held) for each in newcomers] == [1, 4, 9, 14, 64]


def test_a_sequence_that_lacked_room_is_not_tried_again_until_room_is_made():
    bench = Bench(page_count=4)
    first = bench.add(range(6))
    bench.add(range(10, 20))
    assert bench.scheduler._can_try_admission()
    bench.step()
    bench.step()
    assert bench.scheduler.waiting
    assert not bench.scheduler._can_try_admission()
    bench.scheduler.finish(first)
    assert bench.scheduler._can_try_admission()


def test_a_blocked_sequence_is_prefilled_but_gets_logits_only_once_it_is_unblocked():
    bench = Bench()
    sequence = bench.add(range(6), lookahead=None)
    row = bench.step()[sequence]
    assert (sequence.status, len(row.tokens), row.outputs) == (RequestStatus.RUNNING_BLOCKED, 5, 0)
    assert not bench.step()
    bench.scheduler.unblock(sequence, [9])
    row = bench.step()[sequence]
    assert (sequence.status, row.tokens, row.outputs) == (RequestStatus.RUNNING, [5, 9], 2)


def test_a_transition_that_the_table_lacks_raises():
    bench = Bench()
    sequence = bench.add(range(6))
    with pytest.raises(KeyError, match="WAITING"):
        bench.scheduler.block(sequence)
    bench.scheduler.finish(sequence)
    with pytest.raises(KeyError, match="FINISHED"):
        bench.scheduler.unblock(sequence, [])


def test_a_step_overlaps_only_if_nothing_is_to_be_admitted_prefilled_or_preempted():
    bench = Bench(page_count=3)
    scheduler, sequence = bench.scheduler, bench.add(range(7))
    bench.step()
    row = scheduler.schedule_overlapped([sequence])[sequence]
    assert (row.start, len(row.pages)) == (8, 3)
    assert not scheduler.schedule_overlapped([])
    arrival = bench.add([50])
    assert not scheduler.schedule_overlapped([sequence])
    scheduler.finish(arrival)
    while len(sequence.tokens) < scheduler.capacity:
        bench.step()
    assert not scheduler.schedule_overlapped([sequence])


def test_scheduling_needs_no_torch():
    code = "import sys, headrace.stages.decode.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd="/", check=False).returncode == 0
