"""The experts of GPT-OSS: 4-bit floats, with a power of two for each 32."""

import torch
from torch import Tensor

from ...formats import Format
from ..blocks import BLOCK, fp4_blocks, nibbles
from ..build import ExpertMatrices
from ..stored import StoredMatrix
from .integers import Parts, require_shape

PARTS = ("gate_up_proj_blocks", "gate_up_proj_scales", "down_proj_blocks", "down_proj_scales")
_ROWS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2), "down": ("down_proj", 0, 1)}


def read_mxfp4_experts(parts: Parts) -> ExpertMatrices:
    matrices = {}
    for role, (stack, first, step) in _ROWS.items():
        blocks, scales = parts[f"{stack}_blocks"], parts[f"{stack}_scales"]
        require_shape(blocks, *scales.shape, BLOCK // 2)
        matrices[role] = list(map(_matrix, blocks[:, first::step], scales[:, first::step]))
    return matrices


def _matrix(blocks: Tensor, exponents: Tensor) -> StoredMatrix:
    def read() -> Tensor:
        codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)  # Here a byte holds two neighbours.
        return fp4_blocks(exponents, nibbles(codes))

    shape = len(blocks), blocks.shape[1] * BLOCK
    return StoredMatrix(shape, "MXFP4", Format.FP4, blocks.numel() + exponents.numel(), read)
