"""AWQ, as AutoAWQ's `gemm` version stores it: transposed, and packed along the outputs."""

from torch import Tensor

from ..stored import StoredMatrix
from .integers import Parts, Settings, UnservedError, integer_matrix, require_shape, unpack

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def read_awq(settings: Settings, parts: Parts) -> StoredMatrix | None:
    if "qweight" not in parts:
        return None
    version, bits = str(settings.get("version") or "gemm").lower(), settings.get("bits", 4)
    if (version, bits) != ("gemm", 4):
        raise UnservedError(f"AWQ's version {version!a:.20} with {bits!a:.20} bits")
    weights, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"]
    require_shape(scales, len(zeros), 8 * weights.shape[1])
    require_shape(zeros, len(scales), weights.shape[1])
    return integer_matrix("AWQ", 4, len(weights), lambda: _by_output(weights), lambda: _by_output(zeros), scales.T)


def _by_output(words: Tensor) -> Tensor:
    return unpack(words, 4).view(len(words), -1, 8)[..., _NIBBLE_OF_OUTPUT].flatten(1).T
