"""The gated delta net of Qwen3.5 and Qwen3-Next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .layer import Mixer, RecurrentLayer, Rule, convolution_of

_SEPARATE = ("in_proj_qkv", "in_proj_a", "in_proj_b", "in_proj_z")
_INTERLEAVED = ("in_proj_qkvz", "in_proj_ba")


class GatedDeltaNet(Mixer):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.layer = RecurrentLayer(
            rule=Rule.GATED_DELTA,
            **convolution_of(original.conv1d),
            activates=True,
            heads=original.num_v_heads,
            key_heads=original.num_k_heads,
            key_size=original.head_k_dim,
            value_size=original.head_v_dim,
            rates=-original.A_log.float().exp(),
            step_biases=original.dt_bias.float(),
        )
        is_separate = hasattr(original, _SEPARATE[0])
        self.projections = [getattr(original, name) for name in (_SEPARATE if is_separate else _INTERLEAVED)]
        self.order = None if is_separate else _order_of_interleaved(self.layer)
        """Puts the projections' results in the order of the layer's channels, followed by the output's gate."""

    @staticmethod
    def can_replace(module: Any) -> bool:
        projections = {name for name, _ in module.named_children()} - {"conv1d", "norm", "out_proj", "act"}
        return projections in (set(_SEPARATE), set(_INTERLEAVED)) and module.activation == "silu"

    def mix(self, hidden: Tensor, recur: Callable[[Tensor], Tensor]) -> Tensor:
        projected = torch.cat([projection(hidden) for projection in self.projections], -1)
        if self.order is not None:
            projected = projected[:, self.order]
        inputs, gate = projected.split([self.layer.channels, self.layer.output_width], -1)
        size = self.layer.value_size
        gated = self.parts.norm(recur(inputs).reshape(-1, size), gate.reshape(-1, size))
        result: Tensor = self.parts.out_proj(gated.reshape(len(hidden), -1))
        return result


def _order_of_interleaved(layer: RecurrentLayer) -> Tensor:
    """Qwen3-Next's two projections give all that belongs to one key head before they go on to the next."""
    group = layer.heads // layer.key_heads
    columns = torch.arange(layer.channels + layer.output_width, device=layer.taps.device)
    wide, narrow = (each.view(layer.key_heads, -1) for each in columns.tensor_split([-2 * layer.heads]))
    queries, keys, values, gate = wide.split([layer.key_size] * 2 + [group * layer.value_size] * 2, 1)
    gains, steps = narrow.chunk(2, 1)
    return torch.cat([each.flatten() for each in (queries, keys, values, steps, gains, gate)])
