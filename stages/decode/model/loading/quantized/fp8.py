"""8-bit floats, with a scale for the whole matrix, for each row or for each rectangle."""

from dataclasses import replace

import torch
from torch import Tensor

from ...formats import Format
from ..blocks import BLOCK, as_bytes
from ..build import ExpertMatrices
from ..stored import StoredMatrix
from .integers import Parts, Settings, UnservedError, require_shape

STACKED_PARTS = ("gate_up_proj_scale_inv", "gate_up_proj", "down_proj_scale_inv", "down_proj")


def read_fp8(settings: Settings, parts: Parts) -> StoredMatrix | None:
    scales = parts.get("weight_scale_inv", parts.get("weight_scale"))  # Both multiply, whatever the name says.
    return None if scales is None else fp8_matrix(parts["weight"], scales, settings.get("weight_block_size"))


def read_fp8_experts(settings: Settings, parts: Parts) -> ExpertMatrices:
    """For a checkpoint that has one tensor for all of a layer's experts."""

    def matrices(stack: str) -> list[StoredMatrix]:
        pairs = zip(parts[stack], parts[f"{stack}_scale_inv"], strict=True)
        return [fp8_matrix(weights, scales, settings.get("weight_block_size")) for weights, scales in pairs]

    both = matrices("gate_up_proj")
    halves = {role: [_half(each, at) for each in both] for at, role in enumerate(("gate", "up"))}
    return halves | {"down": matrices("down_proj")}


def _half(whole: StoredMatrix, which: int) -> StoredMatrix:
    shape = whole.shape[0] // 2, whole.shape[1]
    return replace(whole, shape=shape, nbytes=whole.nbytes // 2, read=lambda: whole.read().chunk(2)[which].clone())


def fp8_matrix(weights: Tensor, scales: Tensor, rectangle: list[int] | None) -> StoredMatrix:
    if weights.dtype != torch.float8_e4m3fn:
        raise UnservedError(f"scaled weights of the type {str(weights.dtype).removeprefix('torch.')}")
    outputs, inputs = weights.shape
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    is_by_row = scales.shape[1] == 1 and len(scales) in (1, outputs)
    rows, columns = rectangle if rectangle and not is_by_row else (outputs // len(scales), inputs // scales.shape[1])
    require_shape(scales, -(-outputs // rows), -(-inputs // columns))
    format = None if inputs % BLOCK or columns % BLOCK else Format.FP8

    def read() -> Tensor:
        factors = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        factors = factors.repeat_interleave(rows, 0)[:outputs]
        if format is None:
            return weights.float() * factors.repeat_interleave(columns, 1)[:, :inputs]
        factors = factors.repeat_interleave(columns // BLOCK, 1)[:, : inputs // BLOCK]
        codes = weights.contiguous().view(torch.uint8).unflatten(1, (-1, BLOCK))
        return torch.cat([as_bytes(factors, torch.float32), codes], -1).flatten(1)

    return StoredMatrix((outputs, inputs), "FP8", format, weights.nbytes + scales.nbytes, read)
