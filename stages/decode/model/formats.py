"""The formats in which weights are held. cpu/csrc/blocks.h has their layouts in the kernels."""

from enum import IntEnum

import torch

INPUT_GROUP = 16


class Format(IntEnum):
    """A weight format, named and numbered as in GGUF, but for the last two."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q5_0 = 6
    Q8_0 = 8
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    BF16 = 30
    FP4 = 100
    """MXFP4 as in GGUF, with half of its power of two as a bfloat16 in place of the exponent's byte."""
    FP8 = 101
    """A float32 scale, and then 32 floats of 8 bits (e4m3). The kernels multiply it in float32 alone."""

    def __bool__(self) -> bool:
        """F32 is numbered 0, and must not pass for the absence of a format."""
        return True

    @property
    def block_weights(self) -> int:
        return _BLOCKS[self][0]

    @property
    def dtype(self) -> torch.dtype | None:
        """The torch type of the weights, or None for a quantized format."""
        return next((dtype for dtype, each in FLOAT_FORMATS.items() if each is self), None)

    def row_bytes(self, inputs: int) -> int:
        weights, size = _BLOCKS[self]
        return -(-inputs // weights) * size


FLOAT_FORMATS = {torch.float32: Format.F32, torch.float16: Format.F16, torch.bfloat16: Format.BF16}

# The weights and the bytes of a block.
_BLOCKS = {
    Format.Q4_0: (32, 18),
    Format.Q5_0: (32, 22),
    Format.Q8_0: (32, 34),
    Format.Q4_K: (256, 144),
    Format.Q5_K: (256, 176),
    Format.Q6_K: (256, 210),
    Format.FP4: (32, 18),
    Format.FP8: (32, 36),
} | {each: (INPUT_GROUP, INPUT_GROUP * dtype.itemsize) for dtype, each in FLOAT_FORMATS.items()}
