"""Finds the quantized layers among a checkpoint's tensors. To add a format, add a reader and a case to the tests."""

import logging
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ......schemas.errors import SetupError
from .....checkpoint import Checkpoint
from ..build import Weights
from ..stored import StoredMatrix
from . import mxfp4
from .awq import read_awq
from .compressed_tensors import read_compressed_tensors
from .fp8 import STACKED_PARTS, read_fp8, read_fp8_experts
from .gptq import read_gptq
from .integers import Parts, Settings, UnservedError

log = logging.getLogger(__name__)

# A reader returns None for a layer that was left in floats.
_READERS: dict[str, Callable[[Settings, Parts], StoredMatrix | None]] = {
    "awq": read_awq,
    "gptq": read_gptq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "mxfp4": lambda settings, parts: None,
}
_ADVICE = "use another release of it, such as a GGUF file or the 16-bit one"


def quantization_method(checkpoint: Checkpoint) -> str | None:
    """Refuses a method that has no reader."""
    if not (settings := checkpoint.config.get("quantization_config")):
        return None
    method = str(settings.get("quant_method") if isinstance(settings, dict) else settings).lower()
    if method not in _READERS:
        named = "a method that config.json does not name" if method == "none" else f"{method!a:.40}"
        raise SetupError(f"the model {checkpoint.name} is quantized with {named}, which is not served; {_ADVICE}")
    return method


def take_quantized(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Weights:
    method, weights = quantization_method(checkpoint), Weights()
    settings = checkpoint.config.get("quantization_config") or {}
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer, dot, part = name.rpartition(".")
        layers[layer + dot][part] = tensor
    for layer, parts in layers.items():
        try:
            if method and mxfp4.PARTS[0] in parts:
                weights.experts[layer[:-1]] = mxfp4.read_mxfp4_experts(parts)
                parts = {part: tensor for part, tensor in parts.items() if part not in mxfp4.PARTS}
            elif method == "fp8" and STACKED_PARTS[0] in parts:
                weights.experts[layer[:-1]] = read_fp8_experts(settings, parts)
                parts = {}
            elif "weight_scale" in parts and max(each.ndim for each in parts.values()) > 2:
                raise UnservedError("experts that are quantized as one stack")
            elif method and (stored := _READERS[method](settings, parts)):
                weights.matrices[f"{layer}weight"] = stored
                parts = {"bias": parts["bias"]} if "bias" in parts else {}
            _require_floats(parts)
        except UnservedError as reason:
            where = f"{layer[:-1]!a:.80}"
            raise SetupError(f"the model {checkpoint.name} cannot be served: {where} has {reason}; {_ADVICE}") from None
        except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError, AttributeError) as error:
            log.debug("a quantized layer failed to load", exc_info=True)
            raise SetupError(
                f"the model {checkpoint.name} is damaged: the tensors of {layer[:-1]!a:.80} do not fit {method}, "
                "as its config.json describes that"
            ) from error
        # A vector that stayed a view would keep all that has been read of its file in this process's memory.
        weights.tensors |= {layer + part: each.clone() if each.ndim < 2 else each for part, each in parts.items()}
    return weights


def _require_floats(parts: Parts) -> None:
    """transformers would take such a tensor's numbers for the weights, without their scales."""
    for part, tensor in parts.items():
        is_weight = part in ("weight", "qweight") or part.endswith(("_proj", "_packed", "_blocks"))
        if is_weight and (tensor.dtype.itemsize == 1 or tensor.dtype == torch.int32):
            raise UnservedError(f"a tensor of {str(tensor.dtype).removeprefix('torch.')} in an unknown arrangement")
