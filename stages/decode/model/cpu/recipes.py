"""Which format `--quantization` gives to each matrix of a model."""

import re

from ..formats import Format

QUANTIZATIONS = ("int8", "int4")

_ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)(\.|$)")
_SENSITIVE = re.compile(r"\.(\d+)\..*\b(v_proj|down_proj|downs\.\d+)$")
_FOR_NARROW_ROWS = {Format.Q4_K: Format.Q5_0, Format.Q6_K: Format.Q8_0}


def format_for(quantization: str, name: str, inputs: int, *, layer_count: int, is_head: bool) -> Format | None:
    """Returns None for rows that are not whole blocks, and for a router, whose choice a small error would flip."""
    if inputs % Format.Q8_0.block_weights or _ROUTER.search(name):
        return None
    if quantization == "int8":
        return Format.Q8_0
    chosen = Format.Q6_K if is_head or _gets_more_bits(name, layer_count) else Format.Q4_K
    return _FOR_NARROW_ROWS[chosen] if inputs % chosen.block_weights else chosen


def _gets_more_bits(name: str, layer_count: int) -> bool:
    """The mix of GGUF's Q4_K_M, so that `int4` is no larger than that file."""
    if not (found := _SENSITIVE.search(name)):
        return False
    layer, eighth = int(found[1]), layer_count // 8
    return layer < eighth or layer >= 7 * layer_count // 8 or (layer - eighth) % 3 == 2
