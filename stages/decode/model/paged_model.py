"""Implements the engine's `Model` with a backend's step and the model's output layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ..batch import HybridCaches, Row
from ..device.memory import memory_errors
from .backend import Backend, Step
from .cuda.steps import GraphStep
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
    hybrid: HybridCaches
    page_size: int = PAGE_SIZE

    @property
    def supports_overlap(self) -> bool:
        """Only a step that was captured as a CUDA graph is known never to wait for the device."""
        return isinstance(self.step, GraphStep)

    def forward(self, rows: Sequence[Row], sampled: Tensor | None = None) -> Tensor:
        with self.checked_tables.advance(rows) as growths:
            batch = pack(rows, self.page_count, growths)
        with memory_errors():
            return self.step(batch if sampled is None else replace(batch, sampled=sampled))

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        with memory_errors():
            logits = self.backend.project(self.head, hidden, tokens).float()
            if self.logit_scale != 1:
                logits.mul_(self.logit_scale)
            if self.logit_cap:
                logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
            return logits
