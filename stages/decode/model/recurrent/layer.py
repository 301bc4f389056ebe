"""The one form that every kind of recurrent layer takes, and the interface of a cache of their states."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import inf
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ...batch import MAX_PENDING_TOKENS, Row, SavedState
from ..packing import PackedBatch

Recur = Callable[[int, Tensor], Tensor]
"""Given a layer's index and its inputs (`[tokens, channels]`), advances each row's state and returns the outputs."""


class Rule(IntEnum):
    """What follows the convolution, and the order of the layer's channels. Gates are not convolved."""

    CONVOLUTION = 0
    GATED_DELTA = 1
    """Queries, keys and values; then for each head a step, and then for each a gain."""
    MAMBA2 = 2
    """Values (x), keys (B) and queries (C); then for each head a step."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RecurrentLayer:
    """Each head has a state `[key_size, value_size]`, which a token multiplies by `exp(rate * softplus(step + bias))`.

    Consecutive heads share a query and a key. All tensors are float32.
    """

    rule: Rule
    taps: Tensor
    """The convolution's weights, `[inputs that it sees, channels]`, the oldest input's first."""
    bias: Tensor | None = None
    activates: bool = False
    """Whether SiLU follows the convolution."""
    heads: int = 0
    key_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    rates: Tensor | None = None
    step_biases: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, inf)
    skips: Tensor | None = None
    """How much of its value each head adds to its output."""

    @property
    def convolved(self) -> int:
        return self.taps.shape[1]

    @property
    def channels(self) -> int:
        return self.convolved + self.heads * (2 if self.rule is Rule.GATED_DELTA else 1)

    @property
    def output_width(self) -> int:
        return self.heads * self.value_size or self.convolved

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def slot_size(self) -> int:
        """The floats of a slot: the states, then the inputs that the convolution still sees and the pending ones."""
        size = self.state_size + (len(self.taps) - 1 + MAX_PENDING_TOKENS) * self.channels
        return size + -size % 16  # Slots begin on a cache line.


def convolution_of(conv: nn.Conv1d) -> dict[str, Any]:
    """A depthwise convolution's weights, as fields of `RecurrentLayer`."""
    return {"taps": conv.weight[:, 0].T.float().contiguous(), "bias": None if conv.bias is None else conv.bias.float()}


class StateCache(Protocol):
    def begin(self, batch: PackedBatch) -> Recur: ...


class StateRow(NamedTuple):
    """A row's use of the slots, with positions counted from the first token that it replays."""

    source: int | None
    replayed: int
    saves: list[SavedState]


def state_row(row: Row, slot_count: int) -> StateRow:
    """Kernels index memory by these numbers, so a row that points outside the slots is stopped here."""
    if row.state is None or not row.state.saves:
        raise ValueError("a row of a model with recurrent layers needs a slot for its state")
    source, saves = row.state
    begun, end = source.position if source else row.start, row.start + len(row.tokens)
    positions = [begun, *(save.position for save in saves), end]
    in_reach = 0 <= row.start - begun <= MAX_PENDING_TOKENS and end - saves[-1].position <= MAX_PENDING_TOKENS
    in_pool = all(0 <= each.slot < slot_count for each in (source, *saves) if each)
    if not in_reach or not in_pool or positions != sorted(positions):
        raise ValueError("a row's states must be in slots of the pool, in order, and close to its start and its end")
    after = [SavedState(save.slot, save.position - begun) for save in saves]
    return StateRow(source.slot if source else None, row.start - begun, after)


class Mixer(nn.Module):
    """Stands in for transformers' module of a recurrent layer, whose projections and norm it goes on using."""

    layer: RecurrentLayer

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.parts = original
        self.index = -1  # Among the model's recurrent layers.

    @staticmethod
    def can_replace(module: Any) -> bool:
        raise NotImplementedError

    def mix(self, hidden: Tensor, recur: Callable[[Tensor], Tensor]) -> Tensor:
        """`hidden` is `[tokens, width]`, and so is the result."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, *, recur: Recur, **_: Any) -> Tensor:
        return self.mix(hidden_states[0], lambda inputs: recur(self.index, inputs))[None]
