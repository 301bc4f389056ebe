"""Writes integers and their scales as rows of blocks, in the formats that the kernels read."""

import torch
from torch import Tensor

from ..formats import Format

BLOCK = 32


def as_bytes(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """From `[rows, blocks]` to `[rows, blocks, bytes of one number]`."""
    return numbers.to(dtype).contiguous().view(torch.uint8).view(*numbers.shape, -1)


def nibbles(codes: Tensor) -> Tensor:
    """A block's first 16 codes go to the low halves of its bytes, and the others to the high halves."""
    return codes[..., :16] & 15 | codes[..., 16:] << 4


def integer_blocks(integers: Tensor, scales: Tensor, format: Format) -> Tensor:
    """`integers` are int8, within the format's range. `scales` has one for each block."""
    grouped = integers.reshape(len(integers), -1, BLOCK)
    if format is Format.Q8_0:
        fields = [grouped.view(torch.uint8)]
    elif format is Format.Q4_0:
        fields = [nibbles((grouped + 8).view(torch.uint8))]
    else:
        codes = (grouped + 16).view(torch.uint8)
        fifths = (codes >> 4).unflatten(-1, (4, 8)) << torch.arange(8, dtype=torch.uint8)
        fields = [fifths.sum(-1, dtype=torch.uint8), nibbles(codes)]
    return torch.cat([as_bytes(scales, torch.float16), *fields], -1).flatten(1)


def rounded_to_q8_0(values: Tensor) -> Tensor:
    grouped = values.float().reshape(len(values), -1, BLOCK)
    scales = grouped.abs().amax(-1) / 127
    integers = (grouped / scales[..., None]).nan_to_num(0).round().to(torch.int8)
    return integer_blocks(integers.flatten(1), scales, Format.Q8_0)


def fp4_blocks(exponents: Tensor, packed: Tensor) -> Tensor:
    """`exponents` are MXFP4's bytes, one a block. `packed` is `[rows, blocks, 16]`, as `nibbles` gives it."""
    halved = (exponents.to(torch.int16) - 1).clamp(min=0) << 7  # The bits of a bfloat16.
    return torch.cat([as_bytes(halved, torch.int16), packed], -1).flatten(1)
