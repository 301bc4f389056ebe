"""The scheduler with the sliding layers' own pool and with slots for recurrent states."""

import random

import pytest

from headrace.stages.decode.batch import MAX_PENDING_TOKENS, first_visible_page
from headrace.stages.decode.scheduling.priority import DEFAULT_GROUP, Group
from headrace.stages.decode.scheduling.scheduler import Scheduler
from headrace.stages.decode.scheduling.sequence import Sequence
from headrace.stages.decode.scheduling.states import StateSlots
from headrace.stages.decode.scheduling.status import RequestStatus
from headrace.stages.decode.scheduling.windows import WindowPages, window_span

END = 9


class Bench:
    """Each entry of a cache names the scope and every token that it was computed from."""

    def __init__(self, *, size=4, pages=400, step_tokens=32, window=0, spare_window_pages=0, slots=0, caching=True):
        self.size, self.window, self.fed, self.managers = size, window, 0, []
        self.keys, self.states = {}, {}
        if window:
            count = window_span(window, size) + -(-step_tokens // size) + spare_window_pages
            self.managers.append(WindowPages(window=window, page_size=size, page_count=count, step_tokens=step_tokens))
        if slots:
            self.managers.append(StateSlots(slot_count=slots, page_size=size, snapshots=caching, end_tokens={END}))
        sizes = {"page_size": size, "page_count": pages, "step_tokens": step_tokens, "max_num_seqs": 8}
        self.scheduler = Scheduler(**sizes, prefix_caching=caching, managers=self.managers)

    def add(self, prompt, scope="", group=DEFAULT_GROUP):
        self.scheduler.add(sequence := Sequence(list(prompt), scope, group))
        self.scheduler.unblock(sequence, [])
        return sequence

    def step(self, new_tokens=lambda row: [0], *, fails=False):
        rows = self.scheduler.schedule()
        texts = {each: (each.scope, *each.tokens[: row.start], *row.tokens) for each, row in rows.items()}
        self.fed += sum(len(row.tokens) for row in rows.values())
        if self.window:
            self.attend(rows, texts, fails)
        if any(row.state for row in rows.values()):
            self.recur(rows, texts, fails)
        if fails:
            self.scheduler.undo_step()
            return
        for sequence, row in rows.items():
            sequence.tokens += new_tokens(row) if row.outputs else []
            self.scheduler.complete(sequence, row)

    def attend(self, rows, texts, fails):
        def entries(sequence, first):
            pages, text = rows[sequence].window_pages, texts[sequence]
            return {(pages[at // self.size], at % self.size): text[: at + 2] for at in range(first, len(text) - 1)}

        for sequence, row in rows.items():
            self.keys |= dict.fromkeys(entries(sequence, row.start)) if fails else entries(sequence, row.start)
        for sequence, row in () if fails else rows.items():
            first = first_visible_page(row.start, self.window, self.size) * self.size
            assert len(seen := entries(sequence, first)) == len(texts[sequence]) - 1 - first
            assert seen.items() <= self.keys.items()

    def recur(self, rows, texts, fails):
        """Rows run side by side, so none may write a slot that another reads or writes."""
        written = {save.slot: sequence for sequence, row in rows.items() for save in row.state.saves}
        assert len(written) == sum(len(row.state.saves) for row in rows.values())
        for sequence, row in rows.items():
            text, (source, saves) = texts[sequence], row.state
            assert source or not row.start
            if source:
                position, known = self.states[source.slot]
                assert (position, known[: row.start + 1]) == (source.position, text[: row.start + 1])
                assert written.get(source.slot, sequence) is sequence
            assert len(text) - 1 - saves[-1].position <= MAX_PENDING_TOKENS
            for save in saves:
                known = text if save is saves[-1] else text[: save.position + 1]
                self.states[save.slot] = None if fails else (save.position, known)

    def answer(self, *prompts, length=3, scope=""):
        """Returns how many tokens were fed for the prompts."""
        running, before = [self.add(prompt, scope) for prompt in prompts], self.fed
        while running:
            self.step()
            for sequence in [each for each in running if len(each.tokens) >= each.prompt_length + length]:
                self.scheduler.finish(sequence)
                running.remove(sequence)
        return self.fed - before - (length - 1) * len(prompts)


@pytest.mark.parametrize("seed", range(150))
def test_random_traffic_reads_the_right_states_and_windows_conserves_them_and_finishes(seed):
    rng = random.Random(seed)
    bench = Bench(
        size=rng.choice([1, 2, 4]),
        pages=rng.randint(12, 60),
        step_tokens=rng.choice([1, 3, 8, 64]),
        window=rng.choice([1, 3, 9]) * (seed % 3 != 0),
        spare_window_pages=rng.choice([0, 5, 40]),
        slots=rng.choice([2, 3, 6, 20]) * (seed % 3 != 1),
        caching=seed % 7 > 0,
    )
    scheduler, goals, arrivals = bench.scheduler, {}, 14
    longest = min(scheduler.capacity, 100)
    stems = [rng.choices([0, 1, END], [9, 9, 1], k=longest) for _ in range(2)]

    def some_of_the_drafts_and_one_more(row):
        drafts = list(row.tokens[len(row.tokens) - row.outputs + 1 :])
        return [] if rng.random() < 0.1 else [*drafts[: rng.randint(0, len(drafts))], rng.randrange(2)]

    for _ in range(20_000):
        while arrivals and rng.random() < 0.3:
            arrivals -= 1
            length = rng.randint(1, longest)
            group = Group(rng.randrange(3), rng.choice("xy")) if seed % 2 else DEFAULT_GROUP
            sequence = bench.add([*rng.choice(stems)[: length - 1], rng.randrange(2)], rng.choice("aab"), group)
            goals[sequence] = rng.randint(length, longest)
        for sequence in goals:
            if sequence.status is RequestStatus.RUNNING:
                scheduler.block(sequence)
            if sequence.status is not RequestStatus.WAITING and rng.random() < 0.9:
                scheduler.unblock(sequence, rng.choices(range(2), k=rng.choice([0, 0, 3, 20])))
        bench.step(some_of_the_drafts_and_one_more, fails=rng.random() < 0.005)
        for sequence in [each for each, goal in goals.items() if len(each.tokens) > goal or rng.random() < 0.002]:
            scheduler.finish(sequence)
            del goals[sequence]
        if not goals and not arrivals:
            break
    assert not goals
    scheduler.schedule()
    assert all(each.pool.free == each.pool.total for each in (scheduler, *bench.managers))


def test_a_long_answer_holds_only_the_window_of_a_sliding_layer():
    bench = Bench(window=10, spare_window_pages=300)
    bench.add(range(100, 400))
    for _ in range(500):
        bench.step()
    (windows,) = bench.managers
    assert windows.pool.total - windows.pool.free <= window_span(10, 4)


def test_a_burst_computes_its_common_start_once():
    assert Bench(slots=20).answer(*([*range(100, 300), 1000 + number] for number in range(6))) <= 200 + 6 * 4


def test_a_snapshot_is_kept_where_prompts_were_seen_to_part():
    bench, common = Bench(slots=20), list(range(100, 300))
    fed = [bench.answer(common + [1000 + number] * 40) for number in range(3)]
    assert fed == [240, 240, 40]


def test_a_turn_that_repeats_the_last_answer_goes_on_from_within_it():
    bench, prompt = Bench(slots=20), list(range(100, 200))
    bench.answer(prompt, length=100)
    assert bench.answer(prompt + [0] * 100 + [5] * 10) <= 16 + 10


def test_with_few_slots_a_long_answer_does_not_displace_its_prompts_snapshot():
    bench, prompt = Bench(slots=3), list(range(100, 200))
    bench.answer(prompt, length=100)
    assert bench.answer(prompt + [5] * 10) == 16 + 10


def test_another_scope_gets_no_snapshot():
    bench, prompt = Bench(slots=20), list(range(100, 200))
    assert [bench.answer(prompt, scope=scope) for scope in "aab"] == [100, 16, 100]
