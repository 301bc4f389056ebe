"""Reads a checkpoint's weights into transformers' definition of the model."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from ....schemas.errors import SetupError
from ...checkpoint import Checkpoint

log = logging.getLogger(__name__)

STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def read_weights(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        log.debug("the weights failed to load", exc_info=True)
        raise SetupError(
            f"the weights of the model {checkpoint.name} are missing, damaged or unlike its config.json "
            f"({type(error).__name__})"
        ) from error
    # transformers would go on with random numbers in their place.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"the model {checkpoint.name} lacks {len(missing)} of its weights, among them {missing[0]}")
    return model.eval().requires_grad_(False)


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type of most of the weights. It is read from the files, as config.json is often wrong about it."""
    counts: Counter[str] = Counter()
    try:
        for _, tensor in _stored_tensors(checkpoint):
            counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    except (OSError, SafetensorError):
        raise SetupError(f"the weights of the model {checkpoint.name} are damaged; download them again") from None
    commonest = max(counts, key=counts.__getitem__, default="F32")
    return STORED_TYPES.get(commonest, torch.float32)


def undo_rounding(checkpoint: Checkpoint, model: Any) -> None:
    """Restore the norms or routers that a checkpoint keeps in float32: transformers loads all weights as one type."""
    loaded = model.state_dict(keep_vars=True)
    for name, tensor in _stored_tensors(checkpoint):
        weight = loaded.get(name)
        if weight is None or weight.dtype in (torch.float32, STORED_TYPES.get(tensor.get_dtype(), weight.dtype)):
            continue
        stored = tensor[...]
        if torch.equal(stored.to(weight.dtype), weight):  # They differ if transformers rearranged the tensor.
            weight.data = stored.clone()


def _stored_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    """Yield each tensor's name and a lazy slice, whose values are read only when it is indexed."""
    for file in checkpoint.folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            yield from zip(names, map(tensors.get_slice, names), strict=True)
