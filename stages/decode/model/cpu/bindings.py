"""csrc/kernels.h, as ctypes sees it. Calls release the GIL. A structure does not keep its tensors alive."""

from ctypes import CDLL, POINTER, Structure, c_float, c_int64, c_void_p

from torch import Tensor

BLOCK_PAGES = 4
SCRATCH_BYTES = 8
SILU, GELU_TANH = 1, 2


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "panels bias"), *_fields(c_int64, "inputs outputs format"))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "cache sinks"),
        *_fields(c_int64, "format heads kv_heads head_size window"),
        *_fields(c_float, "scale soft_cap"),
    )


class Rotary(Structure):
    _fields_ = (("frequencies", c_void_p), ("scale", c_float))


class DenseLayer(Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm query_norm key_norm attention_output_norm mlp_norm mlp_output_norm"),
        ("query_key_value", Matrix * 3),
        ("output", Matrix),
        ("gate_up", Matrix * 2),
        ("down", Matrix),
        ("attention", POINTER(Attention)),
        *_fields(c_int64, "rotary gate"),
        ("residual_scale", c_float),
    )


class DenseDecoder(Structure):
    _fields_ = (
        ("layers", POINTER(DenseLayer)),
        ("rotaries", POINTER(Rotary)),
        *_fields(c_int64, "layer_count rotary_count"),
        ("final_norm", Norm),
        ("layers_run", POINTER(c_int64)),
    )


class DenseStep(Structure):
    _fields_ = (
        *_fields(c_int64, "count output_count fast"),
        *_fields(c_void_p, "tokens outputs hidden rotations projected attended scratch"),
    )


_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "set_threads": (None, [c_int64]),
    "vector_lanes": (c_int64, []),
    "panel_width": (c_int64, []),
    "multiplies_bfloat16": (c_int64, []),
    "pack": (None, [POINTER(Matrix), c_void_p]),
    "quantize": (None, [POINTER(Matrix), c_void_p, c_int64]),
    "expand_rows": (None, [POINTER(Matrix), c_void_p, c_int64, c_void_p]),
    "linear": (None, [POINTER(Matrix), c_int64, c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_void_p]),
    "paged_attention": (None, [POINTER(Attention), c_void_p, c_int64, c_void_p, c_void_p]),
    "dense_step": (None, [POINTER(DenseDecoder), POINTER(DenseStep)]),
}


class Kernels:
    """The library as one model uses it."""

    def __init__(self, library: CDLL) -> None:
        for name, (result, arguments) in _FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        self.library = library
        self.lanes: int = library.vector_lanes()
        self.panel_width: int = library.panel_width()
        self.multiplies_bfloat16 = bool(library.multiplies_bfloat16())
        self.fast = False
        """Whether products round their inputs to 8 bits or to bfloat16, where the weights and the CPU allow it."""


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
