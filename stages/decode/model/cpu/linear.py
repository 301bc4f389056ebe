"""A linear layer and an embedding table over a packed matrix. With tied weights, both use the same matrix."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .bindings import SCRATCH_BYTES, address
from .matrix import PackedMatrix, checked_indexes


class PackedLinear(nn.Module):
    def __init__(self, packed: PackedMatrix, bias: Tensor | None = None) -> None:
        super().__init__()
        self.packed = packed
        self.weight = torch.empty(0)  # Some models read its type to cast their inputs.
        self.out_features, self.in_features = packed.outputs, packed.inputs
        self._kernels = packed.kernels
        self._bias = None if bias is None else pad(bias.float(), (0, -len(bias) % self._kernels.panel_width)).clone()
        self.matrix = packed.describe(self._bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._multiply(inputs, None)

    def columns(self, inputs: Tensor, wanted: Tensor) -> Tensor:
        """Compute exactly `forward(inputs)[:, wanted]`, reading only the panels that hold those outputs."""
        if not len(wanted):
            return torch.empty(len(inputs), 0)
        panels, within = np.divmod(checked_indexes(wanted, self.out_features), self._kernels.panel_width)
        needed = np.bincount(panels) > 0
        places = (needed.cumsum() - 1)[panels] * self._kernels.panel_width + within
        return self._multiply(inputs, torch.from_numpy(needed.nonzero()[0])).index_select(1, torch.from_numpy(places))

    def _multiply(self, inputs: Tensor, panels: Tensor | None) -> Tensor:
        if inputs.dtype != torch.float32 or inputs.shape[-1] != self.in_features:
            raise ValueError(f"the inputs must be float32 and {self.in_features} wide")
        inputs, rows, kernels = inputs.contiguous(), inputs.numel() // self.in_features, self._kernels
        count = 0 if panels is None else len(panels)
        outputs = inputs.new_empty(*inputs.shape[:-1], count * kernels.panel_width or self.out_features)
        scratch = torch.empty(rows * self.packed.depth * SCRATCH_BYTES, dtype=torch.uint8)
        kernels.library.linear(
            self.matrix, kernels.fast, address(inputs), rows, address(panels), count, address(scratch), address(outputs)
        )
        return outputs


class PackedEmbedding(nn.Module):
    def __init__(self, packed: PackedMatrix, scale: float) -> None:
        super().__init__()
        self.packed, self.scale = packed, scale

    def forward(self, tokens: Tensor) -> Tensor:
        return self.packed.rows(tokens).mul_(self.scale)
