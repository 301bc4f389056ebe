"""csrc/kernels.h, as ctypes sees it. Calls release the GIL. A structure does not keep its tensors alive."""

from ctypes import CDLL, POINTER, Structure, c_float, c_int64, c_void_p

import torch
from torch import Tensor

BLOCK_PAGES = 4
INPUT_GROUP = 16
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "panels bias"), *_fields(c_int64, "inputs outputs format"))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "cache sinks"),
        *_fields(c_int64, "heads kv_heads head_size window"),
        *_fields(c_float, "scale soft_cap"),
    )


class DenseLayer(Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm query_norm key_norm mlp_norm"),
        ("query_key_value", Matrix * 3),
        ("output", Matrix),
        ("gate_up", Matrix * 2),
        ("down", Matrix),
        ("attention", Attention),
    )


class DenseDecoder(Structure):
    _fields_ = (
        ("layers", POINTER(DenseLayer)),
        ("layer_count", c_int64),
        ("frequencies", c_void_p),
        ("rotary_scale", c_float),
        ("final_norm", Norm),
    )


class DenseStep(Structure):
    _fields_ = (
        *_fields(c_int64, "count output_count"),
        *_fields(c_void_p, "tokens outputs hidden rotations projected attended scratch"),
    )


def declare(library: CDLL) -> CDLL:
    for name, result, arguments in [
        ("set_threads", None, [c_int64]),
        ("vector_lanes", c_int64, []),
        ("panel_width", c_int64, []),
        ("linear", None, [POINTER(Matrix), c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_void_p]),
        ("paged_attention", None, [POINTER(Attention), c_void_p, c_int64, c_void_p, c_void_p]),
        ("dense_step", None, [POINTER(DenseDecoder), POINTER(DenseStep)]),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
