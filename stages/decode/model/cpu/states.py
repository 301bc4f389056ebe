"""The recurrent layers' slots, in the layout that the C kernels read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...progress import LAYERS_RUN
from ..packing import PackedBatch
from ..recurrent.layer import Recur, RecurrentLayer, state_row
from .bindings import Kernels, Recurrence, address
from .host import reserve

_MAX_KEY_SIZE = 1024  # A strip of a state is copied to a thread's stack.
_SAVE_BYTES = 16


class StateTable:
    """A batch as an array of C `StateRow`s, with the `Save`s that they point into."""

    def __init__(self, batch: PackedBatch, slot_count: int) -> None:
        rows: list[tuple[int, ...]] = []
        saves: list[tuple[int, int]] = []
        first = self.work = 0
        """The number of new and replayed tokens."""
        for row in batch.rows:
            source, replayed, own = state_row(row, slot_count)
            count, slot = len(row.tokens), -1 if source is None else source
            rows.append((first, count, slot, replayed, self.work, len(own), len(saves) * _SAVE_BYTES))
            saves += own
            first, self.work = first + count, self.work + replayed + count
        self._rows, self._saves = np.array(rows, np.int64), np.array(saves, np.int64)
        self._rows[:, -1] += self._saves.ctypes.data

    @property
    def address(self) -> int:
        return self._rows.ctypes.data


class KernelStates:
    def __init__(self, kernels: Kernels, layers: Sequence[RecurrentLayer], slot_count: int) -> None:
        self._kernels, self._slot_count = kernels, slot_count
        self._layers = layers  # They own the weights.
        sizes = [layer.slot_size * slot_count for layer in layers]
        self._pools = reserve(sum(sizes), torch.float32).split(sizes)
        self.recurrences = list(map(_describe, layers, self._pools))

    @staticmethod
    def suits(kernels: Kernels, layer: RecurrentLayer) -> bool:
        whole_vectors = all(size % kernels.lanes == 0 for size in (layer.convolved, layer.value_size))
        return whole_vectors and layer.key_size % kernels.lanes == 0 and layer.key_size <= _MAX_KEY_SIZE

    def locate(self, batch: PackedBatch) -> StateTable:
        return StateTable(batch, self._slot_count)

    def begin(self, batch: PackedBatch) -> Recur:
        table = self.locate(batch)

        def recur(index: int, inputs: Tensor) -> Tensor:
            LAYERS_RUN.value += 1
            layer, inputs = self._layers[index], inputs.contiguous()
            work, outputs = torch.empty(table.work, layer.channels), torch.empty(len(inputs), layer.output_width)
            rows = table.address, len(batch.rows)
            self._kernels.library.recur(
                self.recurrences[index], *rows, address(inputs), layer.channels, address(work), address(outputs)
            )
            return outputs

        return recur


def _describe(layer: RecurrentLayer, slots: Tensor) -> Recurrence:
    tensors = map(address, (slots, layer.taps, layer.bias, layer.rates, layer.step_biases, layer.skips))
    convolution = layer.rule, layer.slot_size, len(layer.taps), layer.convolved, layer.channels, layer.activates
    heads = layer.heads, layer.key_heads, layer.key_size, layer.value_size
    return Recurrence(*tensors, *convolution, *heads, *layer.step_limits)
