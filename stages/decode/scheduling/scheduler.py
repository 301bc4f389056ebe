"""Chooses each step's rows and gives them pages. Integers only.

Prefill, resume, forced text and drafts are one mechanism: a row feeds the tokens that have no keys and values yet,
and after them, where there is room, tokens that may turn out wrong.
"""

from collections import OrderedDict
from typing import Generic, TypeVar

from ..batch import Row
from .pages import PagePool, Prefix

# After the device ran out of memory, the lowered limits grow by a quarter every so many steps.
_RECOVERY_STEPS = 100


class Sequence:
    """A run of tokens, and the pages that hold its keys and values."""

    def __init__(self, prompt: list[int], scope: str) -> None:
        self.tokens = prompt
        self.prompt_length = len(prompt)
        self.scope = scope
        self.ahead: list[int] | None = None
        """What to feed after `tokens` if there is room. None while the sequence cannot use logits."""
        self.pages: list[int] = []
        """Only ever appended to. A sequence that loses its pages gets a new list."""
        self.computed = 0
        """How many positions have keys and values. Always short of the last token, which gives the next logits."""
        self.published = 0
        self.prefix: Prefix = scope
        """Names the first `published` pages."""
        self.cached_tokens = 0
        self.preemptions = 0


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """No sequence may be longer than `capacity`. The oldest one can then always go on, at the cost of the newest."""

    def __init__(
        self, *, page_size: int, page_count: int, step_tokens: int, max_num_seqs: int, prefix_caching: bool
    ) -> None:
        self.pool = PagePool(page_count)
        self.capacity = page_size * page_count
        self.running: dict[S, None] = {}  # Oldest first.
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self._page_size = page_size
        self._prefix_caching = prefix_caching
        self._step_tokens = self._most_step_tokens = step_tokens
        self._seats = self._most_seats = max_num_seqs
        self._steps = 0
        self._rows: dict[S, Row] = {}
        self._unfilled: list[tuple[S, int, Prefix, int]] = []  # This step's publications, and the state before each.
        # Looking a prompt up costs its length, so one that did not fit is tried again only after a change.
        self._refused: S | None = None

    @property
    def has_candidate(self) -> bool:
        """Whether a sequence waits that is not known to lack room."""
        return bool(self.waiting) and next(iter(self.waiting)) is not self._refused

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self._publish(sequence, sequence.computed)
            self._release(sequence)
        self._refused = None

    def schedule(self) -> dict[S, Row]:
        """The next step. Follow it with `complete` for every row, or with `retract`."""
        self._rows, self._unfilled = {}, []
        self._recover()
        self._admit()
        behind = []
        for sequence in list(self.running):
            if len(sequence.tokens) - sequence.computed > 1:
                behind.append(sequence)
            elif sequence.ahead is not None and sequence in self.running:
                self._feed(sequence, 1)
        # Prompts keep a share of the step even where the streams alone would fill it.
        budget = max(self._step_tokens - len(self._rows), self._step_tokens // 4, 0 if self._rows else 1)
        budget = self._catch_up([sequence for sequence in behind if sequence in self.running], budget)
        self._feed_ahead(budget)
        return self._rows

    def complete(self, sequence: S, row: Row) -> None:
        """Call once the row's new tokens are appended. What was fed ahead and not taken is overwritten later."""
        sequence.computed = min(row.start + len(row.tokens), len(sequence.tokens) - 1)

    def retract(self) -> None:
        """Undo the step, which the device had no memory for, and make the next ones half its size."""
        unfilled = set()
        for sequence, published, prefix, page in reversed(self._unfilled):
            sequence.published, sequence.prefix = published, prefix
            self.pool.unpublish(page)
            unfilled.add(page)
        self._step_tokens = max(1, sum(len(row.tokens) for row in self._rows.values()) // 2)
        self._seats = min(self._seats, self._step_tokens)
        for place, sequence in reversed(list(enumerate(self.running))):
            if not unfilled.isdisjoint(sequence.pages[: sequence.computed // self._page_size]):
                sequence.computed = 0
                self._preempt(sequence)
            elif place >= self._seats:
                self._preempt(sequence)
        self._steps = 0

    def _recover(self) -> None:
        self._steps += 1
        if self._steps % _RECOVERY_STEPS == 0:
            self._step_tokens = min(self._most_step_tokens, self._step_tokens * 5 // 4 + 1)
            self._seats = min(self._most_seats, self._seats * 5 // 4 + 1)

    def _admit(self) -> None:
        if not self.has_candidate or len(self.running) >= self._seats:
            return
        # Pages are taken as they are filled, so count those that running prompts will need, and one each to grow.
        promised = sum(self._pages_short(sequence, len(sequence.tokens)) + 1 for sequence in self.running)
        while self.has_candidate and len(self.running) < self._seats:
            sequence = next(iter(self.waiting))
            self._share(sequence)
            promised += self._pages_short(sequence, len(sequence.tokens))
            if promised > self.pool.free:
                self._release(sequence)
                if not sequence.preemptions:
                    sequence.cached_tokens = 0
                self._refused = sequence
                return
            promised += 1
            del self.waiting[sequence]
            self.running[sequence] = None

    def _catch_up(self, behind: list[S], budget: int) -> int:
        """Share the budget among sequences with several tokens to feed. Gives what is left of it.

        The oldest is sure of half, so that it cannot starve. The rest goes to the shortest first, so that one
        long prompt does not hold up every first token.
        """
        if not behind:
            return budget
        oldest, *others = behind
        others.sort(key=_backlog)
        limit = max((budget + 1) // 2, budget - sum(map(_backlog, others)))
        for sequence in (oldest, *others):
            if budget <= 0:
                break
            if sequence in self.running:
                # Looked up before every chunk: prompts with a common start take turns at it, and none repeats work.
                self._share(sequence)
                budget -= self._feed(sequence, limit)
            limit = budget
        return budget

    def _feed(self, sequence: S, limit: int) -> int:
        """Give the sequence a row of up to `limit` tokens, if pages can be had. Gives the row's length."""
        start, length = sequence.computed, len(sequence.tokens)
        end = length if sequence.ahead is not None else length - 1
        if end - start > limit:
            # Only a sequence that stands at the end of a page can take over the next from another.
            page_end = (start + limit) // self._page_size * self._page_size
            end = page_end if page_end > start else start + limit
        if end == start or (end > len(sequence.pages) * self._page_size and not self._grow(sequence, end)):
            return 0
        if end // self._page_size > sequence.published:
            self._publish(sequence, end)
        if start < sequence.prompt_length:
            self._refused = None
        self._rows[sequence] = Row(sequence.tokens[start:end], start, sequence.pages, int(end == length))
        return end - start

    def _feed_ahead(self, budget: int) -> None:
        """Guesses take spare room only: they preempt nobody."""
        for sequence, row in self._rows.items():
            if sequence.ahead and row.outputs and budget > 0:
                room = (len(sequence.pages) + self.pool.free) * self._page_size - len(sequence.tokens)
                ahead = sequence.ahead[: min(budget, room)]
                self._grow(sequence, len(sequence.tokens) + len(ahead))
                row.tokens = [*row.tokens, *ahead]
                row.outputs += len(ahead)
                budget -= len(ahead)

    def _grow(self, sequence: S, length: int) -> bool:
        needed = self._pages_short(sequence, length)
        while needed > self.pool.free:
            newest = next(other for other in reversed(self.running) if other is sequence or other not in self._rows)
            if newest is sequence:
                return False
            self._preempt(newest)
        sequence.pages.extend(self.pool.allocate() for _ in range(needed))
        return True

    def _pages_short(self, sequence: S, length: int) -> int:
        return max(0, -(-length // self._page_size) - len(sequence.pages))

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        sequence.preemptions += 1
        self.preemptions += 1

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.published, sequence.prefix = [], 0, 0, sequence.scope

    def _share(self, sequence: S) -> None:
        """Skip the pages that somebody has computed, or is computing in this step."""
        size = self._page_size
        if not self._prefix_caching or not sequence.computed == len(sequence.pages) * size == sequence.published * size:
            return
        while (start := sequence.computed) + size < len(sequence.tokens):
            found = self.pool.share(sequence.prefix, sequence.tokens[start : start + size])
            if not found:
                return
            page, sequence.prefix = found
            sequence.pages.append(page)
            sequence.published += 1
            sequence.computed += size
            if not sequence.preemptions:
                sequence.cached_tokens += max(0, min(size, sequence.prompt_length - start))

    def _publish(self, sequence: S, length: int) -> None:
        size = self._page_size
        while self._prefix_caching and (start := sequence.published * size) + size <= length:
            page = sequence.pages[sequence.published]
            if start + size > sequence.computed:
                self._unfilled.append((sequence, sequence.published, sequence.prefix, page))
            sequence.prefix = self.pool.publish(page, sequence.prefix, sequence.tokens[start : start + size])
            sequence.published += 1


def _backlog(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed
