"""A matrix of weights in the panels that the C kernels read."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import FLOAT_FORMATS, INPUT_GROUP, Format
from .bindings import Kernels, Matrix, address, round_up

QUANTIZER_FORMATS = (Format.Q8_0, Format.Q5_0, Format.Q4_K, Format.Q6_K)


class PackedMatrix:
    """The matrix is empty until `panels` is set to `size` bytes, which `fill` writes or the weight cache maps."""

    def __init__(self, kernels: Kernels, format: Format, outputs: int, inputs: int) -> None:
        if format.dtype is None and inputs % format.block_weights:
            raise ValueError(f"rows of {inputs} weights are no whole blocks of {format.name}")
        self.kernels, self.format, self.outputs, self.inputs = kernels, format, outputs, inputs
        self.depth = round_up(inputs, INPUT_GROUP)
        self.size = round_up(outputs, kernels.panel_width) * format.row_bytes(inputs)
        self.panels = torch.empty(0, dtype=torch.uint8)

    def describe(self, bias: Tensor | None = None) -> Matrix:
        if self.panels.nbytes != self.size:
            raise ValueError("the matrix has no memory of its size")
        return Matrix(address(self.panels), address(bias), self.inputs, self.outputs, self.format)

    def fill(self, rows: Tensor) -> None:
        """`rows` are bytes in the matrix's format, or floats, which are quantized if the format is quantized."""
        if rows.is_floating_point() and self.format.dtype is None:
            self._quantize(rows.contiguous())
            return
        if rows.is_floating_point():
            rows = rows.to(self.format.dtype)
            rows = pad(rows, (0, self.depth - self.inputs)) if self.depth > self.inputs else rows
        rows = rows.contiguous()
        if len(rows) != self.outputs or rows.nbytes != self.outputs * self.format.row_bytes(self.inputs):
            raise ValueError("the rows do not have the matrix's shape")
        self.kernels.library.pack(self.describe(), address(rows))

    def _quantize(self, rows: Tensor) -> None:
        if self.format not in QUANTIZER_FORMATS or rows.shape != (self.outputs, self.inputs):
            raise ValueError(f"these rows cannot be quantized to {self.format.name}")
        self.kernels.library.quantize(self.describe(), address(rows), FLOAT_FORMATS[rows.dtype])

    def rows(self, indexes: Tensor) -> Tensor:
        """The weights of these outputs, in float32."""
        chosen = checked_indexes(indexes, self.outputs)
        found = torch.empty(*indexes.shape, self.inputs)
        self.kernels.library.expand_rows(self.describe(), chosen.ctypes.data, chosen.size, address(found))
        return found


def checked_indexes(indexes: Tensor, count: int) -> np.ndarray:
    checked = np.ascontiguousarray(indexes.numpy(), np.int64)
    if checked.size and (checked.min() < 0 or checked.max() >= count):
        raise IndexError("an index lies outside the matrix's outputs")
    return checked
