"""The C kernels for any instruction set, and slow references for their integer arithmetic."""

import functools
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from headrace.stages.decode.model.cpu.bindings import Kernels
from headrace.stages.decode.model.cpu.build import load_library
from headrace.stages.decode.model.cpu.instructions import usable_sets
from headrace.stages.decode.model.cpu.matrix import PackedMatrix
from headrace.stages.decode.model.formats import Format

QUANTIZED = [each for each in Format if each.dtype is None]

_INCLUDES = [Path(sys.prefix, "include"), *map(Path, ["/usr/include", "/usr/local/include", "/opt/homebrew/include"])]
# Where a block holds its float16 scales, as indexes of 16-bit fields.
_SCALE_FIELDS = {Format.Q4_K: [0, 1], Format.Q5_K: [0, 1], Format.Q6_K: [104]}


@functools.cache
def kernels_for(instructions):
    """Native if this CPU has the set, and otherwise through SIMDe's portable intrinsics."""
    if instructions not in usable_sets(torch.cpu.get_capabilities()):
        include = next((folder for folder in _INCLUDES if (folder / "simde").is_dir()), None)
        if include is None:
            pytest.skip(f"this CPU lacks {instructions.name}, and SIMDe's headers are not installed")
        header = Path(__file__).with_name("emulated.h")
        flags = ("-O1", "-w", "-fno-strict-aliasing", "-idirafter", str(include), "-include", str(header))
        version = f"-DHEADER_VERSION={zlib.crc32(header.read_bytes())}"  # The build cache goes by the flags.
        instructions = replace(instructions, flags=(*flags, version))
    kernels = Kernels(load_library(instructions))
    kernels.library.set_threads(3)
    return kernels


def packed(kernels, format, rows, inputs=None):
    matrix = PackedMatrix(kernels, format, len(rows), inputs or rows.shape[1])
    matrix.panels = torch.empty(matrix.size, dtype=torch.uint8)
    matrix.fill(rows)
    return matrix


def random_blocks(rng, format, outputs, inputs, scales):
    """Any bytes are a valid block once its float16 fields are sane. These are drawn from `scales`."""
    count = outputs * inputs // format.block_weights
    blocks = rng.integers(0, 256, (count, format.row_bytes(format.block_weights)), np.uint8)
    return with_scales(blocks, format, rng, scales).reshape(outputs, -1)


def with_scales(blocks, format, rng, scales):
    if format is Format.FP4:  # Its scale is a bfloat16, and FP8's is a float32.
        blocks.view(np.uint16)[:, 0] = rng.choice(np.array(scales, np.float32), len(blocks)).view(np.uint32) >> 16
        return blocks
    if format is Format.FP8:
        blocks[blocks & 127 == 127] = 0  # These codes are NaN.
        blocks.view(np.float32)[:, 0] = rng.choice(np.array(scales, np.float32), len(blocks))
        return blocks
    fields = _SCALE_FIELDS.get(format, [0])
    blocks.view(np.float16)[:, fields] = rng.choice(np.array(scales, np.float16), (len(blocks), len(fields)))
    return blocks


def expanded(blocks, format):
    """By the `gguf` package or torch's own type, which share no code with the kernels."""
    if format in (Format.FP4, Format.FP8):
        each = blocks.reshape(-1, format.row_bytes(format.block_weights))
        if format is Format.FP8:
            values = torch.from_numpy(each[:, 4:]).view(torch.float8_e4m3fn).float().numpy()
            return (values * each.view(np.float32)[:, :1]).reshape(len(blocks), -1)
        doubled = gguf.dequantize(np.insert(each[:, 2:], 0, 128, axis=1), gguf.GGMLQuantizationType.MXFP4)
        return (doubled * (each.view(np.uint16)[:, :1].astype(np.uint32) << 16).view(np.float32)).reshape(
            len(blocks), -1
        )
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(format))


def rounded_to_8_bits(inputs):
    """Each 32 inputs of a row become integers up to 127 and one scale. Returns what they then stand for."""
    groups = inputs.reshape(len(inputs), -1, 32)
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    integers = np.rint(groups * np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0))
    return (integers.astype(np.float64) * scales).reshape(inputs.shape)
