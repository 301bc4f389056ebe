"""What the engine hands to a model each step, and what it expects back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Row:
    """One sequence's share of a step."""

    tokens: Sequence[int]  # The tokens that are new in this step.
    start: int  # The position of the first of them.
    pages: Sequence[int]
    """The sequence's page table, passed by reference. It covers at least `start + len(tokens)` positions."""
    outputs: int
    """How many trailing positions need logits: 0 for a prefill chunk."""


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
class OverlapModel(Model, Protocol):
    """The optional part of a model that overlap scheduling needs."""

    @property
    def supports_overlap(self) -> bool: ...

    def forward(self, rows: Sequence[Row], sampled: Tensor | None = None) -> Tensor:
        """`sampled` is on the device, and replaces the rows' tokens. This must not wait for the device."""
