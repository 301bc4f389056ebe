"""What the engine hands to a model each step, and what it expects back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor


MAX_PENDING_TOKENS = 13
"""The most tokens of a row that may follow its last saved state: one real token and the lookahead tokens."""
WINDOW_BLOCK_PAGES = 4
"""The CPU kernels read so many pages as one block, so a sliding layer's pages are freed in such blocks."""


def first_visible_page(position: int, window: int, page_size: int) -> int:
    """The first page that a sliding layer still holds when `position` is the next to be fed."""
    return max(0, position + 1 - window) // (WINDOW_BLOCK_PAGES * page_size) * WINDOW_BLOCK_PAGES


class SavedState(NamedTuple):
    """A slot that holds the recurrent layers' state after `position` tokens."""

    slot: int
    position: int


class StateUse(NamedTuple):
    source: SavedState | None
    """None at the start of a sequence. If it lies before the row's start, its slot has the inputs in between."""
    saves: Sequence[SavedState]
    """In the order of their positions. The last one also gets the inputs from its position to the row's end."""


class HybridCaches(NamedTuple):
    """What a model keeps beside its pool of pages."""

    window: int = 0
    window_pages: int = 0
    """The size of the sliding layers' own pool, or 0 if they have none."""
    state_slots: int = 0


@dataclass(slots=True)
class Row:
    """One sequence's share of a step."""

    tokens: Sequence[int]  # The tokens that are new in this step.
    start: int  # The position of the first of them.
    pages: Sequence[int]
    """The sequence's page table, passed by reference. It covers at least `start + len(tokens)` positions."""
    outputs: int
    """How many trailing positions need logits: 0 for a prefill chunk."""
    window_pages: Sequence[int] | None = None
    """The page table of the sliding layers' own pool. Its entries before `first_visible_page` are stale."""
    state: StateUse | None = None


class Model(Protocol):
    """A causal language model over a paged key/value cache."""

    page_size: int
    page_count: int
    step_tokens: int
    """The token budget of a step that suits this device."""

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """Return the hidden states of the rows' outputs, `[sum of outputs, width]`.

        In each layer the keys and values of all rows are written before any row attends, so a row may read
        pages that another row fills in the same step. Raises `MemoryError` when the device runs out.
        """

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Return float32 logits, `[len(hidden), vocabulary]` or just the columns `tokens`, for the caller to alter."""


@runtime_checkable
class HybridModel(Model, Protocol):
    """A model whose rows need `window_pages` or `state`, if `hybrid` gives those a size."""

    hybrid: HybridCaches


@runtime_checkable
class OverlapModel(Model, Protocol):
    """The optional part of a model that overlap scheduling needs."""

    @property
    def supports_overlap(self) -> bool: ...

    def forward(self, rows: Sequence[Row], sampled: Tensor | None = None) -> Tensor:
        """`sampled` is on the device, and replaces the rows' tokens. This must not wait for the device."""
