"""Overlap scheduling: the next forward pass starts on the sampled tokens before the host has read them.

A step overlaps only if every request gains one token. The output is the same: a request that turns out to have
finished, or to go on with forced text, ignores its row's logits.
"""

from collections.abc import Collection
from contextlib import suppress

from torch import Tensor

from ..batch import OverlapModel, Row
from ..device.memory import memory_errors
from ..request import EngineRequest
from .scheduler import Scheduler
from .status import FINISHED, RUNNING

# A step with lookahead tokens cannot overlap. They make up for that only if there is one for every so many rows.
_ROWS_PER_LOOKAHEAD_TOKEN = 16


class OverlapScheduler:
    """Invariant: `schedule` is not called between `launch` and `take`, as it could preempt a row that is running."""

    def __init__(self, model: OverlapModel, scheduler: Scheduler[EngineRequest]) -> None:
        self._model, self._scheduler = model, scheduler
        self._launched: tuple[dict[EngineRequest, Row], Tensor] | None = None

    def schedule(self) -> dict[EngineRequest, Row]:
        """Schedule an ordinary step, without its lookahead tokens if they are too few to give up overlap for."""
        if _few_lookahead_tokens(self._scheduler.running):
            self._scheduler.drop_lookahead_tokens()
        return self._scheduler.schedule()

    def launch(self, requests: list[EngineRequest], sampled: Tensor) -> None:
        """Start the next forward pass if it can overlap. `sampled` is on the device, and has each request's token."""
        if _few_lookahead_tokens(requests) and (rows := self._scheduler.schedule_overlapped(requests)):
            with suppress(MemoryError), memory_errors():  # The ordinary step that follows handles a lack of memory.
                # A failed sample is NO_TOKEN. As an index it would cause a device error that fails every request.
                self._launched = rows, self._model.forward(list(rows.values()), sampled.clamp(min=0))

    def take(self) -> tuple[dict[EngineRequest, Row], Tensor] | None:
        """Return the launched rows, and a hidden state for each. Call after appending the sampled tokens."""
        launched, self._launched = self._launched, None
        if launched is None or all(request.status is FINISHED for request in launched[0]):
            return None
        for request, row in launched[0].items():
            if request.status is not RUNNING or len(request.tokens) != row.start + 1:
                row.outputs = 0
        return launched


def _few_lookahead_tokens(requests: Collection[EngineRequest]) -> bool:
    lookaheads = (len(each.lookahead_tokens) for each in requests if each.lookahead_tokens)
    return _ROWS_PER_LOOKAHEAD_TOKEN * sum(lookaheads) < len(requests)
