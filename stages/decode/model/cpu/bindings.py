"""csrc/kernels.h, as ctypes sees it. Calls release the GIL. A structure does not keep its tensors alive."""

from ctypes import CDLL, POINTER, Structure, c_float, c_int64, c_void_p

from torch import Tensor

BLOCK_PAGES = 4
SCRATCH_BYTES = 8
MAX_EXPERTS = 1024
NO_ACTIVATION, SILU, GELU_TANH, SIGMOID, SQUARED_RELU, CLAMPED_SILU = range(6)
NORMALIZE, ACTIVATE, SUM, GATHER, FIND_ROTATIONS, ROTATE, GROW, STORE, ROUTE = range(9)
PRODUCT, ATTEND, RECUR, MIX_EXPERTS, KEEP_OUTPUTS = range(9, 14)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "panels bias"), *_fields(c_int64, "inputs outputs format"))


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "cache sinks"),
        *_fields(c_int64, "format heads kv_heads head_size window shares"),
        *_fields(c_float, "scale soft_cap"),
    )


class Rotary(Structure):
    _fields_ = (("frequencies", c_void_p), ("scale", c_float))


class Activation(Structure):
    _fields_ = (("kind", c_int64), *_fields(c_float, "steepness limit"))


class Recurrence(Structure):
    _fields_ = (
        *_fields(c_void_p, "slots taps bias rates step_biases skips"),
        *_fields(c_int64, "rule slot_size tap_count convolved channels activates heads key_heads key_size value_size"),
        *_fields(c_float, "least_step greatest_step"),
    )


class Router(Structure):
    _fields_ = (*_fields(c_void_p, "bias scales"), *_fields(c_int64, "by_sigmoid normalizes"), ("epsilon", c_float))


class Experts(Structure):
    _fields_ = (("matrices", POINTER(Matrix)), *_fields(c_int64, "count has_gate"))


class View(Structure):
    _fields_ = _fields(c_int64, "start stride column width")


class Operation(Structure):
    _fields_ = (
        ("kind", c_int64),
        *_fields(View, "output input other"),
        ("operand", c_void_p),
        ("count", c_int64),
        ("norm", Norm),
        ("activation", Activation),
        ("scale", c_float),
    )


class ProgramStep(Structure):
    _fields_ = (
        *_fields(c_int64, "count output_count row_count fast"),
        *_fields(c_void_p, "tokens window_tokens outputs rows room scratch layers_run"),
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
    "recur": (None, [POINTER(Recurrence), c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_void_p]),
    "scratch_bytes": (c_int64, [POINTER(Operation)]),
    "run_program": (None, [POINTER(Operation), c_int64, POINTER(ProgramStep)]),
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
