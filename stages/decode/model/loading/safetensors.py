"""Reads a checkpoint's safetensors files into transformers' definition of the model."""

import logging
import re
from collections import Counter, defaultdict
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .....schemas.errors import SetupError
from ....checkpoint import Checkpoint
from ..experts import stacked_experts
from ..formats import FLOAT_FORMATS
from .build import Weights, build_model, empty_model
from .quantized.methods import take_quantized
from .stored import StoredMatrix, float_matrix
from .wrappers import WRAPPERS, text_name, upright_experts

log = logging.getLogger(__name__)

_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_OF_AN_EXPERT = re.compile(rf"(.+\.experts)\.(\d+)\.({'|'.join(_ROLES)})\.weight")


def read_safetensors(
    checkpoint: Checkpoint, config: Any, dtype: torch.dtype, *, groups_experts: bool, exact: bool
) -> Any:
    """With `exact`, tensors that the files keep in another type than `dtype` are not rounded to it."""
    tensors = _mapped_tensors(checkpoint)
    if checkpoint.model_type in WRAPPERS:
        tensors = upright_experts(tensors, config.hidden_size)
        # A wrapper's configuration may claim tied weights where the files have both.
        config.tie_word_embeddings &= not any(name.startswith("lm_head.") for name in tensors)
    weights = take_quantized(checkpoint, tensors)
    try:
        if any(map(_OF_AN_EXPERT.fullmatch, [*weights.tensors, *weights.matrices])) and any(
            stacked_experts(empty_model(config))
        ):
            _collect_experts(weights, floats_too=groups_experts, dtype=None if exact else dtype)
        model = build_model(checkpoint.name, config, weights, dtype, groups_experts=groups_experts)
    except (SetupError, MemoryError):
        raise
    except Exception as error:
        log.debug("the weights failed to load", exc_info=True)
        raise SetupError(
            f"the weights of the model {checkpoint.name} are missing, damaged or unlike its config.json "
            f"({type(error).__name__})"
        ) from error
    if exact:
        _undo_rounding(weights.tensors, model)
    return model


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type of most of the weights that are floats. It is read from the files, as config.json is often wrong."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in _mapped_tensors(checkpoint).values():
        counts[tensor.dtype] += tensor.numel()
    return max((each for each in counts if each in FLOAT_FORMATS), key=counts.__getitem__, default=torch.float32)


def _mapped_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The text model's tensors. They are views of the files, so none is read until it is used."""
    is_wrapper, tensors = checkpoint.model_type in WRAPPERS, {}
    try:
        for file in checkpoint.weight_files:
            with safe_open(file, "pt") as stored:
                for name in stored.keys():  # noqa: SIM118 - It is no dictionary.
                    if (own := text_name(name) if is_wrapper else name) and not own.startswith("mtp."):
                        tensors[own] = stored.get_tensor(name)
    except (OSError, SafetensorError):
        raise SetupError(f"the weights of the model {checkpoint.name} are damaged; download them again") from None
    if not tensors:
        raise SetupError(f"the weights of the model {checkpoint.name} are missing; download them again")
    return tensors


def _collect_experts(weights: Weights, *, floats_too: bool, dtype: torch.dtype | None) -> None:
    """Take out the matrices of single experts, of which transformers would make stacked copies in floats."""
    quantized = {found[1] for name in weights.matrices if (found := _OF_AN_EXPERT.fullmatch(name))}
    numbered: defaultdict[tuple[str, str], dict[int, StoredMatrix]] = defaultdict(dict)
    for name in [*weights.tensors, *weights.matrices]:
        if (found := _OF_AN_EXPERT.fullmatch(name)) and (floats_too or found[1] in quantized):
            stored = weights.matrices.pop(name, None) or float_matrix(weights.tensors.pop(name), dtype)
            numbered[found[1], _ROLES[found[3]]][int(found[2])] = stored
    for (module, role), matrices in numbered.items():
        weights.experts.setdefault(module, {})[role] = [matrices[number] for number in range(len(matrices))]


def _undo_rounding(tensors: dict[str, Tensor], model: Any) -> None:
    """Restore the norms or routers that a checkpoint keeps in float32: transformers loads all weights as one type."""
    loaded = model.state_dict(keep_vars=True)
    for name, stored in tensors.items():
        weight = loaded.get(name, loaded.get(f"{model.base_model_prefix}.{name.partition('.')[2]}"))
        if weight is None or weight.dtype in (torch.float32, stored.dtype) or stored.dtype not in FLOAT_FORMATS:
            continue
        if torch.equal(stored.to(weight.dtype), weight):  # They differ if transformers rearranged the tensor.
            weight.data = stored.clone()
