"""Chooses each step's rows and gives them pages. It owns every request's status and pages, and imports no torch.

Prefill, resume, forced text and draft tokens are one mechanism. A row feeds the tokens that have no keys and values
yet, and then, if the step has room, lookahead tokens, which may turn out to be wrong.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection
from typing import Generic, TypeVar

from ..batch import Row
from .cache_manager import CacheManager
from .pages import PagePool
from .priority import Group, beside_dominant, displaceable, in_turns, next_to_run
from .sequence import Sequence
from .status import ADMIT, BLOCK, FINISH, PREEMPT, RUNNING, UNBLOCK

_RECOVERY_STEPS = 100  # Limits that were lowered for lack of memory grow by a quarter every so many steps.

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """No sequence may be longer than `capacity`, so the first can always go on by preempting later ones."""

    def __init__(
        self,
        *,
        page_size: int,
        page_count: int,
        step_tokens: int,
        max_num_seqs: int,
        prefix_caching: bool,
        managers: Collection[CacheManager] = (),
    ) -> None:
        self.pool = PagePool(page_count)
        self.capacity = page_size * page_count
        self.running: dict[S, None] = {}  # Sorted `in_turns`, and within a group oldest first.
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self._page_size = page_size
        self._managers = managers
        self._prefix_caching = prefix_caching
        self._token_limit = self._max_step_tokens = step_tokens
        self._running_limit = self._max_num_seqs = max_num_seqs
        self._steps = 0
        self._rows: dict[S, Row] = {}
        self._unfilled: list[tuple[S, int]] = []  # The pages that this step registers before they are filled.
        # A prefix lookup is linear in the prompt, so a sequence that did not fit is retried only after a change.
        self._did_not_fit: S | None = None
        self._groups: Counter[Group] = Counter()  # Of the running and the waiting. Most steps have only one.

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None
        self._groups[sequence.group] += 1
        if self._did_not_fit and self._did_not_fit.group != sequence.group:
            self._did_not_fit = None

    def block(self, sequence: S) -> None:
        """Stop sampling the sequence until its next lookahead or mask is ready."""
        sequence.status, sequence.lookahead_tokens = BLOCK[sequence.status], []

    def unblock(self, sequence: S, lookahead_tokens: list[int]) -> None:
        sequence.status, sequence.lookahead_tokens = UNBLOCK[sequence.status], lookahead_tokens

    def finish(self, sequence: S) -> None:
        sequence.status = FINISH[sequence.status]
        self._remove(sequence)
        self._groups[sequence.group] -= 1
        if not self._groups[sequence.group]:
            del self._groups[sequence.group]

    def drop_lookahead_tokens(self) -> None:
        for sequence in self.running:
            sequence.lookahead_tokens.clear()

    def schedule(self) -> dict[S, Row]:
        """Return the next step's rows. Afterwards call `complete` for every row, or `undo_step`."""
        self._rows, self._unfilled = {}, []
        for manager in self._managers:
            manager.end_step(failed=False)
        self._raise_limits()
        self._admit()
        prefills = []
        for sequence in list(self.running):
            if len(sequence.tokens) - sequence.computed > 1:
                prefills.append(sequence)
            elif sequence.status is RUNNING:
                self._add_row(sequence, 1)
        # Prefills keep a quarter of the budget even when the decode rows alone would use it up.
        budget = max(self._token_limit - len(self._rows), self._token_limit // 4, 0 if self._rows else 1)
        budget = self._add_prefill_rows([each for each in prefills if self._may_prefill(each)], budget)
        self._add_lookahead_tokens(budget)
        for manager in self._managers:
            for sequence, row in self._rows.items():
                manager.describe(sequence, row)
        return self._rows

    def schedule_overlapped(self, sampling: list[S]) -> dict[S, Row]:
        """Return a row for the token that each sequence is sampling now, with a placeholder for the token.

        Returns no rows if the next step has more to do than that: to admit, to prefill or to preempt.
        """
        is_limited = self.waiting and self._running_limit <= len(self.running) < self._max_num_seqs
        if self._can_try_admission() or is_limited or len(sampling) < len(self.running):
            return {}
        full = [each for each in sampling if len(each.tokens) == len(each.pages) * self._page_size]
        if len(full) > self.pool.free:
            return {}
        for sequence in full:
            sequence.pages.append(self.pool.allocate())
        return {each: Row([0], len(each.tokens), each.pages, 1) for each in sampling}

    def complete(self, sequence: S, row: Row) -> None:
        """Call after appending the row's new tokens. A later step overwrites the keys of rejected lookahead tokens."""
        sequence.computed = min(row.start + len(row.tokens), len(sequence.tokens) - 1)
        for manager in self._managers:
            manager.complete(sequence, row)

    def undo_step(self) -> None:
        """Undo a step that ran out of device memory, and limit the next ones to half its size."""
        unfilled = set()
        for sequence, page in self._unfilled:
            if sequence.registered_pages:
                sequence.prefixes.pop()
            self.pool.unregister(page)
            unfilled.add(page)
        for manager in self._managers:
            manager.end_step(failed=True)
        self._token_limit = max(1, sum(len(row.tokens) for row in self._rows.values()) // 2)
        self._running_limit = min(self._running_limit, self._token_limit)
        for index, sequence in reversed(list(enumerate(self.running))):
            # The failed step may have advanced some of a sequence's state, or left a page unfilled that it shares.
            if self._managers or not unfilled.isdisjoint(sequence.pages[: sequence.computed // self._page_size]):
                sequence.computed = 0
                self._preempt(sequence)
            elif index >= self._running_limit:
                self._preempt(sequence)
        self._steps = 0

    def _raise_limits(self) -> None:
        self._steps += 1
        if self._steps % _RECOVERY_STEPS == 0:
            self._token_limit = min(self._max_step_tokens, self._token_limit * 5 // 4 + 1)
            if self._running_limit < self._max_num_seqs:
                self._running_limit = min(self._max_num_seqs, self._running_limit * 5 // 4 + 1)
                self._did_not_fit = None

    def _can_try_admission(self) -> bool:
        may_find_place = len(self.running) < self._running_limit or len(self._groups) > 1
        return bool(self.waiting) and may_find_place and self._did_not_fit is None

    def _admit(self) -> None:
        if not self._can_try_admission():
            return
        is_mixed, reserved = len(self._groups) > 1, sum(map(self._reserved_pages, self.running))
        while self._can_try_admission():
            sequence = next(iter(self.waiting))
            if is_mixed:
                sequence = next_to_run(self.waiting, Counter(each.group for each in self.running))
            self._reuse_prefix(sequence)
            needed = self._missing_pages(sequence, len(sequence.tokens))
            if is_mixed:
                reserved -= self._make_room(sequence, reserved + needed)
            if not self._fits(sequence, reserved + needed):
                self._release(sequence)
                if not sequence.was_preempted:
                    sequence.cached_tokens = 0
                self._did_not_fit = sequence
                return
            reserved += needed + 1
            for manager in self._managers:
                manager.admit(sequence, self.running)
            sequence.status = ADMIT[sequence.status]
            self.running[sequence] = self.waiting.pop(sequence)
            if is_mixed:
                self.running = dict.fromkeys(in_turns(self.running))

    def _fits(self, newcomer: S, pages: int) -> bool:
        has_place = len(self.running) < self._running_limit and pages <= self.pool.free
        return has_place and all(manager.admits(newcomer, self.running) for manager in self._managers)

    def _make_room(self, newcomer: S, pages: int) -> int:
        """Displace sequences until there is a place and `pages` are free. Returns the pages reserved for them."""
        victims, unreserved = displaceable(self.running, newcomer.group), 0
        if pages > self.pool.free + sum(len(each.pages) + self._reserved_pages(each) for each in victims):
            return 0  # The newcomer would not fit even then.
        for victim in victims:
            if self._fits(newcomer, pages - unreserved):
                break
            unreserved += self._reserved_pages(victim)
            self._preempt(victim)
        return unreserved

    def _reserved_pages(self, sequence: S) -> int:
        """Pages are allocated only as they are filled. These are the ones that its prompt still needs, and one more."""
        return self._missing_pages(sequence, len(sequence.tokens)) + 1

    def _may_prefill(self, sequence: S) -> bool:
        return sequence in self.running and not any(manager.holds_back(sequence) for manager in self._managers)

    def _add_prefill_rows(self, prefills: list[S], budget: int) -> int:
        """Share the token budget among the sequences that have several tokens to feed. Returns what is left of it.

        The oldest of the most urgent class gets at least half, so that it cannot starve. The rest goes to tenants in
        turn and to the shortest first, so that one long prompt does not delay every other request's first token.
        """
        if not prefills:
            return budget
        oldest, *others = prefills
        others.sort(key=_backlog)
        owed: list[S] = []
        if len(self._groups) > 1:
            owed = beside_dominant(others, self.running)
            others = list(dict.fromkeys([*owed, *in_turns([oldest, *others])[1:]]))
        peers = {*owed, *(each for each in others if each.group.priority_class == oldest.group.priority_class)}
        limit = max((budget + 1) // 2, budget - sum(map(_backlog, peers)))
        for sequence in (oldest, *others):
            if budget <= 0:
                break
            if sequence in self.running:
                # Look the prefix up before every chunk, so that prompts with a common start compute it only once.
                self._reuse_prefix(sequence)
                budget -= self._add_row(sequence, limit)
            limit = budget
        return budget

    def _add_row(self, sequence: S, limit: int) -> int:
        """Give the sequence a row of up to `limit` tokens, if there are pages for it. Returns the row's length."""
        start, length = sequence.computed, len(sequence.tokens)
        end = length if sequence.status is RUNNING else length - 1
        if end - start > limit:
            # End the chunk with a page: only from there can the sequence reuse a page that another has computed.
            page_end = (start + limit) // self._page_size * self._page_size
            end = page_end if page_end > start else start + limit
        if end == start or (end > len(sequence.pages) * self._page_size and not self._allocate(sequence, end)):
            return 0
        if end // self._page_size >= len(sequence.prefixes):
            self._register_pages(sequence, end)
        if start < sequence.prompt_length:
            self._did_not_fit = None
        self._rows[sequence] = Row(sequence.tokens[start:end], start, sequence.pages, int(end == length))
        return end - start

    def _add_lookahead_tokens(self, budget: int) -> None:
        """Lookahead tokens use only spare budget and free pages, so they never cause a preemption."""
        for sequence, row in self._rows.items():
            if sequence.lookahead_tokens and row.outputs and budget > 0:
                extra = sequence.lookahead_tokens[: min(budget, self._room(sequence) - len(sequence.tokens))]
                self._allocate(sequence, len(sequence.tokens) + len(extra))
                row.tokens = [*row.tokens, *extra]
                row.outputs += len(extra)
                budget -= len(extra)

    def _allocate(self, sequence: S, length: int) -> bool:
        """Get pages for `length` positions, preempting later sequences if need be. Returns whether it did."""
        while length > self._room(sequence):
            last = next(other for other in reversed(self.running) if other is sequence or other not in self._rows)
            if last is sequence:
                return False
            self._preempt(last)
        sequence.pages.extend(self.pool.allocate() for _ in range(self._missing_pages(sequence, length)))
        for manager in self._managers:
            manager.allocate(sequence)
        return True

    def _room(self, sequence: S) -> int:
        """The greatest length that the sequence can reach in this step without a preemption."""
        in_pages = (len(sequence.pages) + self.pool.free) * self._page_size
        return min([in_pages, *(manager.room(sequence) for manager in self._managers)])

    def _missing_pages(self, sequence: S, length: int) -> int:
        return max(0, -(-length // self._page_size) - len(sequence.pages))

    def _preempt(self, sequence: S) -> None:
        sequence.status, sequence.was_preempted = PREEMPT[sequence.status], True
        self._remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self._register_pages(sequence, sequence.computed)
            self._release(sequence)
        self._did_not_fit = None

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        for manager in self._managers:
            manager.release(sequence)
        sequence.pages, sequence.computed, sequence.prefixes = [], 0, [sequence.scope]

    def _reuse_prefix(self, sequence: S) -> None:
        """Skip the pages that another sequence has computed, or is computing in this step."""
        size, held, begun = self._page_size, len(sequence.pages), sequence.computed
        if not self._prefix_caching or begun != held * size or sequence.registered_pages < held:
            return
        pages, prefixes = [], sequence.prefixes
        for start in range(begun, len(sequence.tokens) - size, size):
            if not (found := self.pool.find(prefixes[-1], sequence.tokens[start : start + size])):
                break
            pages.append(found[0])
            prefixes.append(found[1])
        for manager in self._managers if pages else ():
            manager.note_match(sequence, begun + len(pages) * size)
        while pages and not all(each.can_resume(sequence, prefixes, held + len(pages)) for each in self._managers):
            del pages[-1], prefixes[-1]
        if not pages:
            return
        sequence.pages += map(self.pool.share, pages)
        sequence.computed += len(pages) * size
        if not sequence.was_preempted:
            sequence.cached_tokens += max(0, min(sequence.computed, sequence.prompt_length) - begun)
        for manager in self._managers:
            manager.resume(sequence)

    def _register_pages(self, sequence: S, length: int) -> None:
        size, prefixes = self._page_size, sequence.prefixes
        while self._prefix_caching and (start := sequence.registered_pages * size) + size <= length:
            page = sequence.pages[start // size]
            if start + size > sequence.computed:
                self._unfilled.append((sequence, page))
            prefixes.append(self.pool.register(page, prefixes[-1], sequence.tokens[start : start + size]))
            for manager in self._managers:
                manager.register(sequence)


def _backlog(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed
