"""A matrix that is still in its file, and how a model's weight refers to one.

The weight is a placeholder of the right shape that takes no memory. A backend reads one matrix at a time into the form
that it runs, so a quantized model is never whole in floats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..dequantize import dequantize
from ..formats import FLOAT_FORMATS, Format


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    shape: tuple[int, int]
    """Outputs and inputs."""
    type_name: str
    """What the file calls its type."""
    format: Format | None
    """The format that holds it without loss, if there is one."""
    nbytes: int
    read: Callable[[], Tensor]
    """Returns rows of blocks if `format` is a quantized one, and otherwise floats."""
    input_order: Tensor | None = None
    """For each of its columns the input that it meets, where those differ."""

    @property
    def is_quantized(self) -> bool:
        return not (self.format and self.format.dtype)

    def values(self) -> Tensor:
        return dequantize(self.read(), self.format) if self.format and self.is_quantized else self.read()


def float_matrix(weights: Tensor, dtype: torch.dtype | None = None) -> StoredMatrix:
    """It is read as `dtype`, or else as it is."""
    format, (outputs, inputs) = FLOAT_FORMATS.get(dtype or weights.dtype, Format.F32), weights.shape
    return StoredMatrix((outputs, inputs), format.name, format, weights.nbytes, lambda: weights.to(format.dtype))


class ReorderedInputs(nn.Module):
    """A linear layer whose columns stay in a file's order, because moving them would break up its blocks."""

    order: Tensor

    def __init__(self, linear: nn.Module, order: Tensor) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("order", order, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.linear(inputs.index_select(-1, self.order))
        return outputs


def placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def refer(module: nn.Module, stored: StoredMatrix) -> nn.Module:
    """Make the module's weight refer to a matrix. Returns what must take the module's place."""
    module.weight.__dict__["stored"] = stored
    return module if stored.input_order is None else ReorderedInputs(module, stored.input_order)


def stored_of(weight: object) -> StoredMatrix | None:
    return getattr(weight, "stored", None)


def stored_matrices(model: nn.Module) -> dict[Tensor, tuple[StoredMatrix, list[str]]]:
    """For each placeholder, its matrix and the names of the modules that use it."""
    found: dict[Tensor, tuple[StoredMatrix, list[str]]] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding) and (stored := stored_of(module.weight)):
            found.setdefault(module.weight, (stored, []))[1].append(name)
    return found
