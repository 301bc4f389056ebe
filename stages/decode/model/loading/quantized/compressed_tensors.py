"""compressed-tensors: packed integers (W4A16, W8A16), plain ones (W8A8), and 8-bit floats.

The scales of activations and of the KV cache are not read, since those are not quantized as the checkpoint plans.
"""

import torch
from torch import Tensor

from ..stored import StoredMatrix
from .fp8 import fp8_matrix
from .integers import Parts, Settings, UnservedError, integer_matrix, require_bits, require_shape, unpack


def read_compressed_tensors(settings: Settings, parts: Parts) -> StoredMatrix | None:
    if settings.get("transform_config"):
        raise UnservedError("rotated weights (transform_config)")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnservedError("sparse weights (sparsity_config)")
    if "weight_scale" not in parts:
        return None
    if "weight_packed" in parts:
        return _read_packed(parts)
    weights, scales = parts["weight"], parts["weight_scale"]
    if weights.dtype == torch.int8:
        return _read_plain(weights, scales, parts.get("weight_zero_point"))
    schemes = (group.get("weights") or {} for group in settings.get("config_groups", {}).values())
    return fp8_matrix(weights, scales, next(filter(None, (each.get("block_structure") for each in schemes)), None))


def _for_each_row(numbers: Tensor, outputs: int) -> Tensor:
    return (numbers.reshape(-1, 1) if numbers.ndim < 2 else numbers).expand(outputs, -1)


def _read_packed(parts: Parts) -> StoredMatrix:
    words, packed_zeros = parts["weight_packed"], parts.get("weight_zero_point")
    if words.dtype != torch.int32:
        raise UnservedError("4-bit floats (NVFP4 or MXFP4)")
    outputs, inputs = parts["weight_shape"].tolist()
    bits, scales = require_bits(round(32 * words.shape[1] / inputs)), _for_each_row(parts["weight_scale"], outputs)
    require_shape(words, outputs, -(-inputs * bits // 32))

    def zeros() -> Tensor:
        return unpack(parts["weight_zero_point"].T, bits).T[:outputs]

    if packed_zeros is not None:
        require_shape(packed_zeros, -(-outputs * bits // 32), scales.shape[1])
    zero, groups = 2 ** (bits - 1) if packed_zeros is None else zeros, parts.get("weight_g_idx")
    return integer_matrix(f"W{bits}A16", bits, inputs, lambda: unpack(words, bits)[:, :inputs], zero, scales, groups)


def _read_plain(weights: Tensor, scales: Tensor, zeros: Tensor | None) -> StoredMatrix:
    outputs, inputs = weights.shape
    zero = 0 if zeros is None or not zeros.any() else lambda: _for_each_row(zeros, outputs)
    return integer_matrix("W8A8", 8, inputs, lambda: weights.to(torch.int16), zero, _for_each_row(scales, outputs))
