"""What the integer formats share: a weight is `(integer - zero) * scale`, with a zero and a scale for each group."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...formats import Format
from ..blocks import BLOCK, integer_blocks
from ..stored import StoredMatrix

Settings = Mapping[str, Any]
"""A checkpoint's `quantization_config`."""
Parts = Mapping[str, Tensor]
"""The tensors of one layer, by the last part of their names."""


class UnservedError(Exception):
    """The message says what the layer has, or is."""


def unpack(words: Tensor, bits: int) -> Tensor:
    """Split int32 words along the last dimension into unsigned fields, the lowest first."""
    fields = words.contiguous().view(torch.uint8)
    return (fields if bits == 8 else torch.stack([fields & 15, fields >> 4], -1).flatten(-2)).to(torch.int16)


def require_bits(bits: float) -> int:
    if bits not in (4, 8):
        raise UnservedError(f"weights of {bits:g} bits")
    return int(bits)


def require_shape(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"a tensor has the shape {list(tensor.shape)} in place of {list(shape)}")


def integer_matrix(
    type_name: str,
    bits: int,
    inputs: int,
    integers: Callable[[], Tensor],
    zeros: Callable[[], Tensor] | int,
    scales: Tensor,
    groups: Tensor | None = None,
) -> StoredMatrix:
    """`integers` gives `[outputs, inputs]`. `scales` and `zeros` are `[outputs, groups]`, or all have one zero.

    `groups` has each input's group, if they are not consecutive.
    """
    outputs, count = scales.shape
    size, order = inputs // count, None
    # Groups have a power of two for their size. Any other quotient means that the last one is shorter.
    if inputs % count or (count > 1 and size.bit_count() > 1):
        raise UnservedError("groups of unequal size")
    if groups is not None and not torch.equal(groups.long(), in_order := torch.arange(inputs) // size):
        order = groups.argsort(stable=True)
        if not torch.equal(groups[order].long(), in_order):
            raise UnservedError("groups of unequal size")
    # A 4-bit integer less its own zero needs five bits. An 8-bit one would need nine, which no format has.
    formats = {(4, True): Format.Q4_0, (4, False): Format.Q5_0, (8, True): Format.Q8_0}
    format = None if size % BLOCK else formats.get((bits, isinstance(zeros, int)))

    def read() -> Tensor:
        whole = integers() if order is None else integers()[:, order]
        centred = whole.reshape(outputs, count, size) - (zeros if isinstance(zeros, int) else zeros()[..., None])
        if format is None:
            return (centred * scales[..., None].float()).flatten(1)
        return integer_blocks(centred.flatten(1).to(torch.int8), scales.repeat_interleave(size // BLOCK, 1), format)

    return StoredMatrix((outputs, inputs), type_name, format, outputs * inputs * bits // 8 + scales.nbytes, read, order)
