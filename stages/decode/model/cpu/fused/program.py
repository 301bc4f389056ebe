"""Builds a list of the operations that csrc/kernels.h describes, and gives their results room."""

from collections.abc import Callable, Sequence
from ctypes import Array, Structure, addressof
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...loading.stored import ReorderedInputs
from .. import bindings
from ..bindings import Activation, Matrix, Norm, Operation, View, address, round_up
from ..linear import PackedLinear

_ROW_ALIGNMENT = 16
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    bindings.SILU: functional.silu,
    bindings.GELU_TANH: lambda inputs: functional.gelu(inputs, approximate="tanh"),
    bindings.SQUARED_RELU: lambda inputs: inputs.relu().square(),
}


class UnfusableError(Exception):
    """The operations cannot express the model. The message says what it has."""


class Columns(NamedTuple):
    """A C `View`."""

    start: int = 0
    stride: int = 0
    column: int = 0
    width: int = 0

    def split(self, *widths: int) -> list["Columns"]:
        require(sum(widths) == self.width, "a projection of an unexpected width")
        return [self._replace(column=self.column + sum(widths[:at]), width=width) for at, width in enumerate(widths)]


ABSENT = Columns()


class RmsNorm(NamedTuple):
    weights: Tensor
    epsilon: float


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnfusableError(f"they have {otherwise}")


def children_of(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module.named_children() if not isinstance(child, nn.Identity | nn.Dropout)}


def rms_norm(module: Any, size: int) -> RmsNorm:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    weights = getattr(module, "weight", None)
    require(epsilon is not None and not isinstance(module, nn.LayerNorm), f"the norm {type(module).__name__}")
    if weights is None:
        return RmsNorm(torch.ones(size), epsilon or 0.0)
    require(weights.shape == (size,), "a norm of an unexpected width")
    # Some norms multiply by 1 + weight. A row of ones shows which kind this is.
    adds_one = (module(torch.ones_like(weights)) - weights).mean() > 0.5
    return RmsNorm(weights + 1 if adds_one else weights, epsilon or 0.0)


def activation_of(function: Callable[[Tensor], Tensor]) -> Activation:
    """Identify the function by its outputs, because models give it many names. Large inputs show a clamp."""
    inputs = torch.cat([torch.linspace(-4, 4, 9), torch.tensor([1e3])])
    for kind, known in _ACTIVATIONS.items():
        if torch.allclose(function(inputs), known(inputs), atol=1e-6):
            return Activation(kind)
    raise UnfusableError("they have an activation function that the kernels lack")


def matrices_of(linears: Sequence[Any], inputs: int) -> "Array[Matrix]":
    require(all(isinstance(each, PackedLinear) for each in linears), "a projection that is no plain linear layer")
    require(all(each.in_features == inputs for each in linears), "a projection of an unexpected width")
    return (Matrix * len(linears))(*(each.matrix for each in linears))


class Program:
    """A result's room is used again after `free_results`, unless it was made before `keep_results`."""

    def __init__(self) -> None:
        self.floats_per_token = 0
        self._operations: list[Operation] = []
        self._owners: list[object] = []  # Of the memory that the operations point to.
        self._live: list[Columns] = []
        self._kept = 0
        self._last_write: tuple[int, list[Columns]] = 0, []

    def new(self, width: int) -> Columns:
        start = self._live[-1].start + round_up(self._live[-1].width, _ROW_ALIGNMENT) if self._live else 0
        self._live.append(Columns(start, width, 0, width))
        self.floats_per_token = max(self.floats_per_token, start + round_up(width, _ROW_ALIGNMENT))
        return self._live[-1]

    def keep_results(self) -> None:
        self._kept = len(self._live)

    def free_results(self) -> None:
        del self._live[self._kept :]

    def own(self, tensor: Tensor | None) -> int | None:
        """The address of a tensor, which stays valid as long as this program."""
        self._owners.append(tensor := None if tensor is None else tensor.contiguous())
        return address(tensor)

    def add(
        self,
        kind: int,
        output: Columns,
        input: Columns = ABSENT,
        other: Columns = ABSENT,
        operand: "Structure | Array[Any] | Tensor | None" = None,
        **fields: Any,
    ) -> Columns:
        self._owners.append(operand)
        pointer = self.own(operand) if isinstance(operand, Tensor | None) else addressof(operand)
        self._operations.append(Operation(kind, View(*output), View(*input), View(*other), pointer, **fields))
        if kind in (bindings.STORE, bindings.RECUR):
            self._last_write = len(self._operations), list(self._live)
        return output

    def product(
        self,
        inputs: Columns,
        *linears: Any,
        norm: RmsNorm | None = None,
        activation: Activation | None = None,
        into: Columns | None = None,
        scale: float = 1.0,
    ) -> Columns:
        """The linear layers' results side by side, or with `activation` the first's gating the second's.

        With `into`, the result times `scale` is added to those columns, which must be whole rows.
        """
        if len(linears) == 1 and isinstance(linears[0], ReorderedInputs) and not norm:
            inputs, linears = self.gather(inputs, linears[0].order), (linears[0].linear,)
        matrices = matrices_of(linears, inputs.width)
        widths = [each.outputs for each in matrices]
        width = widths[0] if activation else sum(widths)
        require(not activation or widths in ([width], [width] * 2), "a gate of an unexpected width")
        require(not into or into.stride == width, "a projection of an unexpected width")
        self._owners.append(linears)
        fields: dict[str, Any] = {
            "count": len(linears),
            "activation": activation or Activation(),
            "scale": scale if into else 0,
        }
        described = Norm(self.own(norm.weights), norm.epsilon) if norm else Norm()
        return self.add(bindings.PRODUCT, into or self.new(width), inputs, operand=matrices, norm=described, **fields)

    def normalize(self, inputs: Columns, norm: RmsNorm, *, group: int = 0, in_place: bool = False) -> Columns:
        """Each group of columns is normalized alone. By default a group is as wide as the weights, which repeat."""
        require(inputs.width % len(norm.weights) == 0, "a norm of an unexpected width")
        described = Norm(self.own(norm.weights.repeat(inputs.width // len(norm.weights))), norm.epsilon)
        output = inputs if in_place else self.new(inputs.width)
        return self.add(bindings.NORMALIZE, output, inputs, count=group or len(norm.weights), norm=described)

    def gate(self, gates: Columns, values: Columns, activation: Activation) -> Columns:
        """Multiplies `values` in place."""
        require(gates.width in (1, values.width), "a gate of an unexpected width")
        return self.add(bindings.ACTIVATE, values, gates, values, activation=activation)

    def accumulate(self, total: Columns, addend: Columns, scale: float = 1.0) -> Columns:
        require(total.width == addend.width, "a result of an unexpected width")
        return self.add(bindings.SUM, total, addend, total, scale=scale)

    def scale(self, values: Columns, factor: float) -> Columns:
        return values if factor == 1 else self.add(bindings.SUM, values, values, scale=factor)

    def gather(self, inputs: Columns, order: Tensor) -> Columns:
        require(int(order.max()) < inputs.width, "a projection of an unexpected width")
        return self.add(bindings.GATHER, self.new(len(order)), inputs, operand=order.long())

    def finish(self) -> "Array[Operation]":
        """Once the last cache is written only the tokens with outputs matter, so the others are dropped there."""
        place, live = self._last_write
        self.add(
            bindings.KEEP_OUTPUTS, ABSENT, operand=(View * len(live))(*(View(*each) for each in live)), count=len(live)
        )
        self._operations.insert(place, self._operations.pop())
        return (Operation * len(self._operations))(*self._operations)
