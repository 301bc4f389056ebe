"""A linear layer whose weights are packed for the C kernels, in the type that they were stored in."""

from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .bindings import FORMATS, INPUT_GROUP, Matrix, address, round_up
from .host import Arena


class PackedLinear(nn.Module):
    def __init__(self, kernels: CDLL, weight: Tensor, bias: Tensor | None, arena: Arena) -> None:
        super().__init__()
        self._kernels = kernels
        self.weight = torch.empty(0)  # Some models read its type to cast their inputs.
        self._panel_width: int = kernels.panel_width()
        self.out_features, self.in_features = weight.shape
        self.depth = round_up(self.in_features, INPUT_GROUP)
        extra_outputs = -self.out_features % self._panel_width
        if extra_outputs or self.depth > self.in_features:
            weight = pad(weight, (0, self.depth - self.in_features, 0, extra_outputs))
        if weight.dtype == torch.bfloat16:
            # Two vectors share each 32-bit lane, so a shift and a mask widen them.
            lanes = kernels.vector_lanes()
            arranged = weight.reshape(-1, self._panel_width // (2 * lanes), 2, lanes, self.depth).permute(0, 4, 1, 3, 2)
        else:
            arranged = weight.reshape(-1, self._panel_width, self.depth).transpose(1, 2)
        self._panels = arena.copy(arranged)
        self._bias = None if bias is None else pad(bias.float(), (0, extra_outputs)).clone()
        self.matrix = Matrix(
            address(self._panels), address(self._bias), self.in_features, self.out_features, FORMATS[weight.dtype]
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self._multiply(inputs, None)

    def columns(self, inputs: Tensor, wanted: Tensor) -> Tensor:
        """Equal to the bit to `forward(inputs)[:, wanted]`, at the cost of just the panels that hold them."""
        indexes = wanted.numpy().astype(np.int64, copy=False)
        if not len(indexes):
            return torch.empty(len(inputs), 0)
        if indexes.min() < 0 or indexes.max() >= self.out_features:
            raise IndexError("a column lies outside the layer's outputs")
        panels, within = np.divmod(indexes, self._panel_width)
        needed = np.bincount(panels) > 0
        places = (needed.cumsum() - 1)[panels] * self._panel_width + within
        return self._multiply(inputs, torch.from_numpy(needed.nonzero()[0])).index_select(1, torch.from_numpy(places))

    def _multiply(self, inputs: Tensor, panels: Tensor | None) -> Tensor:
        if inputs.dtype != torch.float32 or inputs.shape[-1] != self.in_features:
            raise ValueError(f"the inputs must be float32 and {self.in_features} wide")
        inputs, rows = inputs.contiguous(), inputs.numel() // self.in_features
        panel_count = 0 if panels is None else len(panels)
        outputs = inputs.new_empty(*inputs.shape[:-1], panel_count * self._panel_width or self.out_features)
        scratch = inputs.new_empty(rows, self.depth)
        self._kernels.linear(
            self.matrix, address(inputs), rows, address(panels), panel_count, address(scratch), address(outputs)
        )
        return outputs
