"""LFM2's short convolution, between two gates."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .layer import Mixer, RecurrentLayer, Rule, convolution_of


class ShortConv(Mixer):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.layer = RecurrentLayer(rule=Rule.CONVOLUTION, **convolution_of(original.conv))

    @staticmethod
    def can_replace(module: Any) -> bool:
        return {name for name, _ in module.named_children()} == {"in_proj", "conv", "out_proj"}

    def mix(self, hidden: Tensor, recur: Callable[[Tensor], Tensor]) -> Tensor:
        before, after, values = self.parts.in_proj(hidden).chunk(3, -1)
        result: Tensor = self.parts.out_proj(after * recur(before * values))
        return result
