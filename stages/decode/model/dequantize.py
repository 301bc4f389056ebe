"""Expands rows of blocks in plain torch operators, on any device. Every formula is GGUF's, except for FP4 and FP8."""

from collections.abc import Callable

import torch
from torch import Tensor

from .formats import Format


def dequantize(rows: Tensor, format: Format) -> Tensor:
    """From `[rows, bytes]` in a quantized format to `[rows, weights]` in float32."""
    blocks = rows.reshape(-1, format.row_bytes(format.block_weights))
    return _EXPANDERS[format](blocks).reshape(len(rows), rows.shape[1] // blocks.shape[1] * format.block_weights)


def _number(blocks: Tensor, at: int, dtype: torch.dtype = torch.float16) -> Tensor:
    return blocks[:, at : at + dtype.itemsize].clone(memory_format=torch.contiguous_format).view(dtype).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """For each `run` bytes: the lowest field of each, then the next field of each, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (torch.unflatten(packed, 1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def _q4_0(blocks: Tensor) -> Tensor:
    return (_fields(blocks[:, 2:], 4, 16).float() - 8) * _number(blocks, 0)


def _q5_0(blocks: Tensor) -> Tensor:
    integers = _fields(blocks[:, 6:], 4, 16) | _fields(blocks[:, 2:6], 1, 1) << 4
    return (integers.float() - 16) * _number(blocks, 0)


def _q8_0(blocks: Tensor) -> Tensor:
    return blocks[:, 2:].view(torch.int8) * _number(blocks, 0)


def _with_minimums(blocks: Tensor, integers: Tensor) -> Tensor:
    first, second, both = blocks[:, 4:16].chunk(3, 1)
    scales = torch.cat([first & 63, both & 15 | first >> 6 << 4], 1) * _number(blocks, 0)
    minimums = torch.cat([second & 63, both >> 4 | second >> 6 << 4], 1) * _number(blocks, 2)
    return torch.unflatten(integers, 1, (8, 32)) * scales[..., None] - minimums[..., None]


def _q4_k(blocks: Tensor) -> Tensor:
    return _with_minimums(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Tensor:
    return _with_minimums(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Tensor:
    integers = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    scales = blocks[:, 192:208].view(torch.int8) * _number(blocks, 208)
    return torch.unflatten(integers.float() - 32, 1, (16, 16)) * scales[..., None]


def _fp4(blocks: Tensor) -> Tensor:
    codes = _fields(blocks[:, 2:], 4, 16)
    size = codes & 7
    doubled = torch.where(size < 2, size, (2 + (size & 1)) << (size >> 1).clamp(min=1) - 1).float()
    return torch.where(codes < 8, doubled, -doubled) * _number(blocks, 0, torch.bfloat16)


def _fp8(blocks: Tensor) -> Tensor:
    return blocks[:, 4:].view(torch.float8_e4m3fn).float() * _number(blocks, 0, torch.float32)


_EXPANDERS: dict[Format, Callable[[Tensor], Tensor]] = {
    Format.Q4_0: _q4_0,
    Format.Q5_0: _q5_0,
    Format.Q8_0: _q8_0,
    Format.Q4_K: _q4_k,
    Format.Q5_K: _q5_k,
    Format.Q6_K: _q6_k,
    Format.FP4: _fp4,
    Format.FP8: _fp8,
}
