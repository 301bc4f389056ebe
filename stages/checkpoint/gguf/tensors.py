"""A tensor in a GGUF file, read on demand and given in transformers' arrangement."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from .faults import unsupported
from .header import TensorEntry
from .parts import Part
from .placement import Placement

_EXPANDED_AT_ONCE = 2**20  # In values. Expanding makes several temporary arrays of its result's size.


@dataclass(frozen=True, eq=False)
class GgufTensor:
    part: Part
    entry: TensorEntry
    placement: Placement

    def __post_init__(self) -> None:
        name, has_blocks = self.entry.name, GGML_QUANT_SIZES[self.type][0] > 1
        if not _can_expand(self.type) or (self.placement.rows and len(self.entry.shape) == 1 and has_blocks):
            raise unsupported(f"the tensor {name} has the type {self.type.name}; choose another quantization")

    @property
    def type(self) -> GGMLQuantizationType:
        return self.entry.type

    @cached_property
    def shape(self) -> tuple[int, ...]:
        rows = self.placement.rows
        return (len(rows()), *self.entry.shape[1:]) if rows else self.entry.shape

    @property
    def nbytes(self) -> int:
        return self.entry.nbytes * self.shape[0] // self.entry.shape[0] if self.placement.rows else self.entry.nbytes

    @property
    def offset(self) -> int:
        """The position of the tensor's first byte in its file."""
        return self.part.header.data_start + self.entry.offset

    def blocks(self, rows: slice = slice(None)) -> NDArray[np.uint8]:
        """Read the stored bytes as [rows, bytes per row]. `rows` selects consecutive rows.

        A vector is one row, and a stack of matrices has the rows of each in turn.
        """
        if rows.step not in (None, 1):
            raise ValueError("the rows must be consecutive")
        if not self.placement.rows:
            start, stop, _ = rows.indices(self._row_count)
            return self._read_rows(start, max(start, stop))
        ordered = self._read_rows(0, self._row_count).reshape(self.entry.shape[0], -1)[self.placement.rows()]
        return (ordered if len(self.shape) > 1 else ordered.reshape(1, -1))[rows]

    def values(self, rows: slice = slice(None)) -> NDArray[np.float32]:
        """The dequantized values, as transformers' model would hold them, but for `input_order`. As in `blocks`."""
        blocks, width = self.blocks(rows), self.shape[-1]
        values = np.empty((len(blocks), width), np.float32)
        step = max(1, _EXPANDED_AT_ONCE // width)
        with np.errstate(all="ignore"):  # A damaged scale gives a NaN in the result. A warning would add nothing.
            for start in range(0, len(blocks), step):
                values[start : start + step] = dequantize(blocks[start : start + step], self.type)
            if self.placement.shift:
                values -= self.placement.shift
            if self.placement.is_negated_exp:
                values = np.log(-values)
        return values if len(self.shape) > 1 else values.reshape(-1)

    @property
    def _row_count(self) -> int:
        return math.prod(self.entry.shape[:-1])

    def _read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        row_bytes = self.entry.nbytes // self._row_count
        data = np.empty((stop - start) * row_bytes, np.uint8)
        self.part.read_into(data.data, self.offset + start * row_bytes)
        return data.reshape(-1, row_bytes)


@cache
def _can_expand(type: GGMLQuantizationType) -> bool:
    """Whether `gguf` can dequantize this type. It has no public list of such types, so try one block."""
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True
