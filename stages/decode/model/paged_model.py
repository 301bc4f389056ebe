"""The engine's `Model`: a backend's step, and the output layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..batch import Row
from .backend import Backend, Step
from .packing import PAGE_SIZE, TableTracker, pack


@dataclass(eq=False)
class PagedModel:
    backend: Backend
    step: Step
    head: nn.Module
    logit_scale: float
    logit_cap: float | None
    page_count: int
    step_tokens: int
    checked_tables: TableTracker
    page_size: int = PAGE_SIZE

    def forward(self, rows: Sequence[Row]) -> Tensor:
        with self.checked_tables.advance(rows) as growths:
            batch = pack(rows, self.page_count, growths)
        with memory_errors():
            return self.step(batch)

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        with memory_errors():
            logits = self.backend.project(self.head, hidden, tokens).float()
            if self.logit_scale != 1:
                logits.mul_(self.logit_scale)
            if self.logit_cap:
                logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
            return logits


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise `MemoryError` when any device runs out."""
    try:
        yield
    except RuntimeError as error:
        # The CPU allocator has no exception type of its own.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError("the device is out of memory") from error
        raise
