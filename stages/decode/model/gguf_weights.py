"""Builds transformers' definition of a model around the tensors of a GGUF file."""

import logging
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from ....schemas.errors import SetupError
from .weights import STORED_TYPES

if TYPE_CHECKING:
    from ...checkpoint.gguf import GgufModel, GgufTensor

log = logging.getLogger(__name__)


def commonest_type(gguf: "GgufModel") -> str:
    counts: Counter[str] = Counter()
    for tensor in gguf.tensors.values():
        counts[tensor.type.name] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def read_gguf(name: str, gguf: "GgufModel", config: Any, dtype: torch.dtype, *, matrices: bool) -> Any:
    """If `matrices` is false, matrices are placeholders of the right shape, for a backend that reads them itself."""
    _check_shapes(name, gguf, config)
    if matrices and commonest_type(gguf) not in STORED_TYPES:
        log.warning(
            "only the CPU kernels, on one tensor rank, keep a GGUF file's weights packed: here its %.2f GB become %.2f",
            sum(tensor.nbytes for tensor in gguf.tensors.values()) / 1e9,
            sum(math.prod(tensor.shape) for tensor in gguf.tensors.values()) * dtype.itemsize / 1e9,
        )

    def weight(tensor: "GgufTensor") -> Tensor:
        if matrices and len(tensor.shape) > 1:
            return torch.from_numpy(tensor.values()).to(dtype)
        return torch.zeros((), dtype=dtype).expand(tensor.shape)

    state = {key: weight(tensor) for key, tensor in gguf.tensors.items()}
    disable_progress_bar()
    definition = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = definition.from_pretrained(None, config=config, state_dict=state, dtype=dtype, attn_implementation="eager")
    # Norms and biases are float32 in the file, and transformers would have rounded them to `dtype`.
    for key, tensor in gguf.tensors.items():
        if len(tensor.shape) == 1:
            model.get_parameter(key).data = torch.tensor(tensor.values())
    if gguf.rope_factors is not None:
        model.get_decoder().rotary_emb.inv_freq /= torch.tensor(gguf.rope_factors)
    return model.eval().requires_grad_(False)


def _check_shapes(name: str, gguf: "GgufModel", config: Any) -> None:
    """Check on the meta device, so that a header's sizes allocate nothing before the tensors confirm them."""
    try:
        with torch.device("meta"):
            wanted = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    except Exception as error:
        log.debug("the model failed to build", exc_info=True)
        raise SetupError(f"the sizes in the header of {name} make no model ({type(error).__name__})") from error
    if missing := sorted(wanted.keys() - gguf.tensors.keys()):
        raise SetupError(f"the model {name} lacks {len(missing)} of its weights, among them {missing[0]}")
    for key, tensor in gguf.tensors.items():
        if key not in wanted:
            raise SetupError(f"the model {name} has weights that its architecture has no place for: {key}")
        if tuple(wanted[key].shape) != tuple(tensor.shape):
            raise SetupError(
                f"the model {name} is damaged: {key} has the shape {list(tensor.shape)}, "
                f"where its header implies {list(wanted[key].shape)}"
            )
