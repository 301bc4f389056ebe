"""The CPU through torch's operators alone."""

from typing import Any

import torch
from torch import nn

from ..backend import Backend
from ..block_modules import read_into_torch
from .host import available_bytes
from .modules import Float16Linear, WideningEmbedding

_STEP_PRODUCTS_PER_THREAD = 14e9  # Multiply-adds: about a third of a second.
_MIN_STEP_TOKENS, _MAX_STEP_TOKENS = 32, 512


class PlainCpuBackend(Backend):
    device = torch.device("cpu")
    dtype = torch.float32
    cache_share = 0.25
    has_hybrid_cache = True

    def __init__(self, weight_dtype: torch.dtype, threads: int) -> None:
        self.weight_dtype = weight_dtype
        self.threads = threads

    def free_bytes(self) -> int:
        return available_bytes()

    def step_tokens(self, weight_count: int) -> int:
        affordable = int(_STEP_PRODUCTS_PER_THREAD * self.threads / weight_count)
        return min(max(affordable, _MIN_STEP_TOKENS), _MAX_STEP_TOKENS)

    def prepare(self, model: Any) -> None:
        torch.set_num_threads(self.threads)
        read_into_torch(model, self.device, packed=True)
        if WideningEmbedding.can_replace(model.get_input_embeddings()):
            model.set_input_embeddings(WideningEmbedding(model.get_input_embeddings()))
        # By name, so that each original is freed as soon as it is replaced.
        for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
            if Float16Linear.can_replace(linear := model.get_submodule(name)):
                model.set_submodule(name, Float16Linear(linear))
        model.float()
