"""GPTQ: transposed, with weights packed along the inputs and zeros along the outputs."""

from torch import Tensor

from ..stored import StoredMatrix
from .integers import Parts, Settings, UnservedError, integer_matrix, require_bits, require_shape, unpack

_ADDED_TO_ZEROS = {"gptq": 1, "gptq_v2": 0}


def read_gptq(settings: Settings, parts: Parts) -> StoredMatrix | None:
    if "qweight" not in parts:
        return None
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    if layout not in _ADDED_TO_ZEROS:
        raise UnservedError(f"GPTQ's layout {layout!a:.20}")
    weights, scales, groups = parts["qweight"], parts["scales"], parts.get("g_idx")
    # A checkpoint may give some layers other bits than its settings say.
    bits = require_bits(settings["bits"] if groups is None else 32 * len(weights) / len(groups))
    require_shape(scales, len(scales), weights.shape[1])

    def zeros() -> Tensor:
        return (unpack(parts["qzeros"], bits).T + _ADDED_TO_ZEROS[layout]) % (1 << bits)

    # Some symmetric checkpoints store their zeros in another layout than they name, so those are not read.
    if not (is_symmetric := settings.get("sym", True)):
        require_shape(parts["qzeros"], len(scales), weights.shape[1] * bits // 32)
    inputs, zero = len(weights) * 32 // bits, 2 ** (bits - 1) if is_symmetric else zeros
    return integer_matrix("GPTQ", bits, inputs, lambda: unpack(weights.T, bits), zero, scales.T, groups)
