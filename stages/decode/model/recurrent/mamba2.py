"""Mamba2, as Nemotron-H and Granite 4 have it."""

from collections.abc import Callable
from math import inf
from typing import Any

from torch import Tensor

from .layer import Mixer, RecurrentLayer, Rule, convolution_of


class Mamba2(Mixer):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        least, greatest = original.time_step_limit or (0.0, inf)
        self.layer = RecurrentLayer(
            rule=Rule.MAMBA2,
            **convolution_of(original.conv1d),
            activates=True,
            heads=original.num_heads,
            key_heads=original.n_groups,
            key_size=original.ssm_state_size,
            value_size=original.head_dim,
            rates=-original.A_log.float().exp(),
            step_biases=original.dt_bias.float(),
            step_limits=(least, greatest),
            skips=original.D.float(),
        )

    @staticmethod
    def can_replace(module: Any) -> bool:
        children = {name for name, _ in module.named_children()} - {"act"}
        # Falcon-H1's has the same parts, and multiplies their results by constants.
        is_plain = not hasattr(module, "ssm_in_multiplier") and getattr(module, "activation", None) == "silu"
        return children == {"in_proj", "conv1d", "norm", "out_proj"} and hasattr(module, "n_groups") and is_plain

    def mix(self, hidden: Tensor, recur: Callable[[Tensor], Tensor]) -> Tensor:
        gate, inputs = self.parts.in_proj(hidden).split([self.layer.output_width, self.layer.channels], -1)
        result: Tensor = self.parts.out_proj(self.parts.norm(recur(inputs), gate).to(hidden.dtype))
        return result
