"""Launches the next forward pass on tokens that are still on the device, so that it runs while the host reads them.

Only a batch in which every request gains one token runs ahead. Nothing is guessed: a request that turns out to have
ended, or to go on with forced text, merely has no use for its row's logits.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from torch import Tensor

from ..batch import Model, Row
from ..device.memory import memory_errors
from ..request import EngineRequest
from .scheduler import Scheduler

# Feeding guesses leaves the device idle while the host plans. Fewer than one in so many rows do not make up for that.
_ROWS_PER_GUESS = 16


class AheadModel(Model, Protocol):
    """A model whose `runs_ahead` is true."""

    def forward(self, rows: Sequence[Row], sampled: Tensor | None = None) -> Tensor:
        """`sampled` lies on the device, and stands in for the rows' tokens. This does not wait for it."""


class Launched(NamedTuple):
    rows: dict[EngineRequest, Row]
    hidden: Tensor
    """One state for each row, whether or not the row still wants its output."""


class OverlapScheduler:
    """Between `launch` and `take` the scheduler must not be asked for a step, since that could take pages away."""

    def __init__(self, model: AheadModel, scheduler: Scheduler[EngineRequest], max_num_seqs: int) -> None:
        self._model, self._scheduler, self._max_num_seqs = model, scheduler, max_num_seqs
        self._launched: Launched | None = None

    def withhold_few_guesses(self) -> None:
        """Call before scheduling."""
        running = self._scheduler.running
        if _few_guesses(running):
            for generation in running:
                if generation.ahead:
                    generation.ahead = []

    def launch(self, generations: Sequence[EngineRequest], sampled: Tensor) -> None:
        """`sampled` has the next token of each generation. Does nothing where the scheduler has more to do."""
        scheduler, page_size = self._scheduler, self._model.page_size
        could_admit = scheduler.has_candidate and len(scheduler.running) < self._max_num_seqs
        if could_admit or len(generations) < len(scheduler.running) or not _few_guesses(generations):
            return
        full = [each for each in generations if len(each.tokens) == len(each.pages) * page_size]
        if len(full) > scheduler.pool.free:
            return
        for generation in full:
            generation.pages.append(scheduler.pool.allocate())
        rows = {each: Row([0], len(each.tokens), each.pages, 1) for each in generations}
        with suppress(MemoryError), memory_errors():  # The scheduler's own step will meet the lack, and shrink.
            # A failed pick is negative, and as an index would spoil the device for every request.
            self._launched = Launched(rows, self._model.forward(list(rows.values()), sampled.clamp(min=0)))

    def take(self) -> Launched | None:
        """The pass that is under way. Call once the tokens that it was launched on are appended and planned for."""
        launched, self._launched = self._launched, None
        if launched is None or all(generation.ended for generation in launched.rows):
            return None
        for generation, row in launched.rows.items():
            if generation.ahead is None or len(generation.tokens) != row.start + 1:
                row.outputs = 0
        return launched


def _few_guesses(generations: Collection[EngineRequest]) -> bool:
    return _ROWS_PER_GUESS * sum(len(each.ahead) for each in generations if each.ahead) < len(generations)
