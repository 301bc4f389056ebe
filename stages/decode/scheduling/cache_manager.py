"""What the scheduler asks of a cache that a hybrid model keeps beside the pages of its full-attention layers."""

# ruff: noqa: B027 - A manager overrides only those of the last methods that concern it.

from abc import ABC, abstractmethod
from collections.abc import Collection

from ..batch import Row
from .pages import PrefixId
from .sequence import Sequence


class CacheManager(ABC):
    """Lengths and positions count tokens. `prefixes` is as in `Sequence`, and may go beyond the sequence's own."""

    @abstractmethod
    def can_resume(self, sequence: Sequence, prefixes: list[PrefixId], page_count: int) -> bool:
        """Whether the cache has what the sequence needs to go on after so many pages."""

    @abstractmethod
    def resume(self, sequence: Sequence) -> None:
        """The sequence has skipped to `computed`, which `can_resume` allowed."""

    @abstractmethod
    def admits(self, sequence: Sequence, running: Collection[Sequence]) -> bool: ...

    @abstractmethod
    def room(self, sequence: Sequence) -> int:
        """The greatest length that the sequence's next row can reach without a preemption."""

    @abstractmethod
    def describe(self, sequence: Sequence, row: Row) -> None:
        """Tell the model, in a row whose tokens are final, where to read and write this cache."""

    @abstractmethod
    def complete(self, sequence: Sequence, row: Row) -> None:
        """The row has run, and `computed` says how much of it stands."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def end_step(self, *, failed: bool) -> None:
        """What the last step was to write is there now, unless it failed. A second call does nothing."""

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> None:
        """The sequence is about to join `running`."""

    def note_match(self, sequence: Sequence, length: int) -> None:
        """Another prompt had the same first `length` tokens."""

    def holds_back(self, sequence: Sequence) -> bool:
        """Whether the sequence's prefill should wait for what another is computing."""
        return False

    def allocate(self, sequence: Sequence) -> None:
        """The sequence's page table has grown, within `room`."""

    def register(self, sequence: Sequence) -> None:
        """The sequence's `prefixes` have gained an entry."""
