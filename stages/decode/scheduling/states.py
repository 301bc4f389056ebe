"""The slots in which recurrent layers keep a state: one for each running sequence, and the rest for snapshots.

A state cannot be rolled back. So a row saves it before its first token that has an output, with the inputs of the
tokens from there on, and the next row applies those that still stand. A snapshot is a state at the end of a page, under
the prefix of that page. A prompt can skip cached pages only up to a snapshot.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ..batch import MAX_PENDING_TOKENS, Row, SavedState, StateUse
from .cache_manager import CacheManager
from .pages import PagePool, PrefixId
from .sequence import Sequence

# Templates write an assistant's header in another way once its turn is over, so the last snapshot lies before it.
_HEADER_TOKENS = 16
_OUTPUT_PAGES = 4  # A sequence has one snapshot in its output, which moves on by so many pages.
_SLOTS_TO_SPARE = 4  # With fewer, that snapshot would displace those of its prompt, which are worth more.
_PAGES_WORTH_WAITING = 4


@dataclass(slots=True)
class _State:
    slot: int | None = None
    source: SavedState | None = None  # In `slot`, or in a snapshot that the sequence holds a reference to.
    wanted: set[int] = field(default_factory=set)  # The positions of its snapshots.
    match: int = 0  # Where it parts from the pages in the prefix cache.
    in_output: PrefixId | None = None
    # It waits until another sequence, while that has this page table, has computed this position.
    follows: tuple[Sequence, list[int], int] | None = None


class StateSlots(CacheManager):
    """With two slots or more, a sequence that runs alone always fits. `end_tokens` end a prompt's messages."""

    def __init__(self, *, slot_count: int, page_size: int, snapshots: bool, end_tokens: Collection[int] = ()) -> None:
        self.pool = PagePool(slot_count)
        self._page_size, self._snapshots, self._end_tokens = page_size, snapshots, end_tokens
        self._states: defaultdict[Sequence, _State] = defaultdict(_State)
        # Each snapshot that the step writes: its slot, its prefix, and the prefix of one that it replaces.
        self._unfilled: list[tuple[int, PrefixId, PrefixId | None]] = []

    def can_resume(self, sequence: Sequence, prefixes: list[PrefixId], page_count: int) -> bool:
        return self.pool.find(prefixes[page_count]) is not None

    def resume(self, sequence: Sequence) -> None:
        self._set_source(sequence, SavedState(self.pool.acquire(sequence.prefixes[-1]), sequence.computed))

    def note_match(self, sequence: Sequence, length: int) -> None:
        self._states[sequence].match = length

    def admits(self, sequence: Sequence, running: Collection[Sequence]) -> bool:
        return self.pool.free > 0

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> None:
        state = self._states[sequence]
        state.slot = self.pool.allocate()
        if not self._snapshots:
            return
        # The first message is often an instruction that other prompts will share.
        first_end = next((at for at, token in enumerate(sequence.tokens) if token in self._end_tokens), 0)
        state.wanted = {at - at % self._page_size for at in (first_end, sequence.prompt_length - _HEADER_TOKENS)}
        shared = {other: self._shared_length(sequence, other) for other in running if _may_lead(other, sequence)}
        leader = max(
            (other for other in shared if other.computed < shared[other]), key=shared.__getitem__, default=None
        )
        if leader and shared[leader] - sequence.computed >= _PAGES_WORTH_WAITING * self._page_size:
            self._states[leader].wanted.add(shared[leader])
            state.follows = leader, leader.pages, shared[leader]

    def holds_back(self, sequence: Sequence) -> bool:
        state = self._states[sequence]
        if state.follows:
            leader, pages, position = state.follows
            if leader.pages is not pages or leader.computed >= position or sequence.computed >= position:
                state.follows = None
        return state.follows is not None

    def room(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1 + MAX_PENDING_TOKENS

    def describe(self, sequence: Sequence, row: Row) -> None:
        state, kept = self._states[sequence], row.start + len(row.tokens) - row.outputs
        assert state.slot is not None
        snapshots = self._plan_snapshots(sequence, state, kept) if self._snapshots else []
        row.state = StateUse(state.source, [*snapshots, SavedState(state.slot, kept)])

    def complete(self, sequence: Sequence, row: Row) -> None:
        assert row.state is not None
        self._set_source(sequence, row.state.saves[-1])

    def release(self, sequence: Sequence) -> None:
        self._set_source(sequence, None)
        if (slot := self._states.pop(sequence).slot) is not None:
            self.pool.release([slot])

    def end_step(self, *, failed: bool) -> None:
        for slot, prefix, replaced in self._unfilled:
            if not failed:
                self.pool.register(slot, prefix)
                if replaced is not None:
                    self.pool.evict(replaced)
            self.pool.release([slot])
        self._unfilled = []

    def _set_source(self, sequence: Sequence, source: SavedState | None) -> None:
        state = self._states[sequence]
        if state.source and state.source.slot != state.slot:
            self.pool.release([state.source.slot])
        state.source = source

    def _plan_snapshots(self, sequence: Sequence, state: _State, kept: int) -> list[SavedState]:
        """Snapshots take only slots that no running sequence needs, the least recently used first."""
        begun = state.source.position if state.source else 0
        in_output = kept - kept % (_OUTPUT_PAGES * self._page_size)
        wanted = {*state.wanted, state.match, in_output if in_output > sequence.prompt_length else 0}
        saves = []
        for position in sorted(each for each in wanted if begun < each <= kept):
            prefix, replaced = sequence.prefixes[position // self._page_size], None
            if not self.pool.free or self.pool.find(prefix) or any(prefix == each[1] for each in self._unfilled):
                continue
            if position > sequence.prompt_length:
                if self.pool.free < _SLOTS_TO_SPARE:
                    continue
                replaced, state.in_output = state.in_output, prefix
            saves.append(SavedState(self.pool.allocate(), position))
            self._unfilled.append((saves[-1].slot, prefix, replaced))
        return saves

    def _shared_length(self, one: Sequence, other: Sequence) -> int:
        """The length of the whole pages with which both begin. It leaves each a token to feed."""
        ends = range(self._page_size, min(len(one.tokens), len(other.tokens)), self._page_size)
        return bisect_left(ends, True, key=lambda end: one.tokens[:end] != other.tokens[:end]) * self._page_size


def _may_lead(other: Sequence, sequence: Sequence) -> bool:
    """Whether `other` is in its prefill and comes first in the scheduler's order, so that it never waits in turn."""
    is_first = other.group.tenant == sequence.group.tenant and other.group <= sequence.group
    return is_first and other.scope == sequence.scope and other.computed < len(other.tokens) - 1
