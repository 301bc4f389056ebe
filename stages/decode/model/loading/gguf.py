"""Builds transformers' definition of a model around the tensors of a GGUF file."""

import logging
import math
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .....schemas.errors import SetupError
from ..experts import stacked_experts
from ..formats import Format
from .blocks import fp4_blocks
from .build import ExpertMatrices, Weights, build_model, empty_model
from .stored import StoredMatrix, placeholder, stored_of

if TYPE_CHECKING:
    from ....checkpoint.gguf import GgufModel, GgufTensor

log = logging.getLogger(__name__)

_MXFP4_BYTES = 17


def commonest_type(gguf: "GgufModel") -> str:
    counts: Counter[str] = Counter()
    for tensor in gguf.tensors.values():
        counts[tensor.type.name] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def read_gguf(name: str, gguf: "GgufModel", config: Any, matrix_dtype: torch.dtype, dtype: torch.dtype) -> Any:
    """Matrices stay in the file, and become `matrix_dtype` if they are expanded. The other weights are `dtype`."""
    model = build_model(name, config, _arrange(name, gguf, config), torch.float32, groups_experts=True)
    for weight in model.parameters():
        weight.data = placeholder(weight.shape, matrix_dtype) if stored_of(weight) else weight.data.to(dtype)
    if gguf.rope_factors is not None:
        rotary = model.get_decoder().rotary_emb
        frequencies = rotary.inv_freq if hasattr(rotary, "inv_freq") else rotary.full_attention_inv_freq
        frequencies /= torch.tensor(gguf.rope_factors)
    return model


def _arrange(name: str, gguf: "GgufModel", config: Any) -> Weights:
    """Shapes are checked on the meta device, so that a header's sizes allocate nothing before tensors confirm them."""
    try:
        empty = empty_model(config)
    except Exception as error:
        log.debug("the model failed to build", exc_info=True)
        raise SetupError(f"the sizes in the header of {name} make no model ({type(error).__name__})") from error
    wanted, experts, weights = empty.state_dict(), dict(stacked_experts(empty)), Weights()
    halves: defaultdict[str, list[GgufTensor]] = defaultdict(list)
    for key, tensor in gguf.tensors.items():
        halves[key.partition(":")[0]].append(tensor)
    for key, parts in halves.items():
        if key not in wanted:
            raise SetupError(f"the model {name} has weights that its architecture has no place for: {key}")
        owner, _, attribute = key.rpartition(".")
        shape = tuple(wanted[key].shape)
        if owner in experts and len(shape) == 3:
            count, outputs, inputs = (shape[0], *shape[:0:-1]) if experts[owner].is_transposed else shape
            _check_shapes(name, key, parts, (count, outputs // len(parts), inputs))
            weights.experts.setdefault(owner, {}).update(_experts(attribute, parts))
        elif owner in experts:  # GPT-OSS interleaves the biases of its gates and of what they gate.
            _check_shapes(name, key, parts, (shape[0], shape[1] // len(parts)))
            weights.tensors[key] = torch.stack([torch.from_numpy(each.values()) for each in parts], -1).flatten(1)
        elif len(shape) == 2 and len(parts[0].shape) == 2:
            _check_shapes(name, key, parts, (shape[0] // len(parts), shape[1]))
            weights.matrices[key] = _joined([_matrix(each, 0, each.shape[0]) for each in parts])
        else:  # The converter adds or drops dimensions of small tensors.
            _check_shapes(name, key, parts, parts[0].shape if math.prod(parts[0].shape) == math.prod(shape) else shape)
            weights.tensors[key] = torch.from_numpy(parts[0].values()).reshape(shape)
    return weights


def _check_shapes(name: str, key: str, parts: "list[GgufTensor]", shape: tuple[int, ...]) -> None:
    for part in parts:
        if tuple(part.shape) != shape:
            raise SetupError(
                f"the model {name} is damaged: {key} has the shape {list(part.shape)}, "
                f"where its header implies {list(shape)}"
            )


def _experts(stack: str, parts: "list[GgufTensor]") -> ExpertMatrices:
    """`stack` is `down_proj`, `up_proj` or `gate_up_proj`. The last is stored whole, or as its two halves."""
    roles, (count, stride, _) = stack.split("_")[:-1], parts[0].shape
    rows = stride * len(parts) // len(roles)
    starts = [(part, first) for part in parts for first in range(0, stride, rows)]
    return {
        role: [_matrix(part, first + expert * stride, rows) for expert in range(count)]
        for role, (part, first) in zip(roles, starts, strict=True)
    }


def _matrix(tensor: "GgufTensor", first: int, count: int) -> StoredMatrix:
    rows, type_name = slice(first, first + count), tensor.type.name
    format = Format.FP4 if type_name == "MXFP4" else Format.__members__.get(type_name)

    def read() -> Tensor:
        if format is None:
            return torch.from_numpy(tensor.values(rows))
        blocks = torch.from_numpy(tensor.blocks(rows))
        if format is Format.FP4:
            blocks = blocks.unflatten(1, (-1, _MXFP4_BYTES))
            return fp4_blocks(blocks[..., 0], blocks[..., 1:])
        return blocks.view(format.dtype) if format.dtype else blocks

    order = torch.from_numpy(tensor.placement.input_order()) if tensor.placement.input_order else None
    nbytes = tensor.nbytes * count // math.prod(tensor.shape[:-1])
    return StoredMatrix((count, tensor.shape[-1]), type_name, format, nbytes, read, order)


def _joined(parts: list[StoredMatrix]) -> StoredMatrix:
    """One matrix above another. If they differ in format, no format holds both."""
    if len(parts) == 1:
        return parts[0]
    format = parts[0].format if len({each.format for each in parts}) == 1 else None
    type_name = " with ".join(dict.fromkeys(each.type_name for each in parts))

    def read() -> Tensor:
        return torch.cat([each.read() if format else each.values() for each in parts])

    shape = sum(each.shape[0] for each in parts), parts[0].shape[1]
    return StoredMatrix(shape, type_name, format, sum(each.nbytes for each in parts), read)
