"""The interface to one kind of device. The base class implements it with plain torch operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import AttentionLayer, PagedCache, run_decoder
from .block_modules import read_into_torch
from .packing import PackedBatch
from .parallel.group import Group
from .plain_cache import PlainCache
from .recurrent.layer import RecurrentLayer, StateCache
from .recurrent.plain_states import PlainStates

Step = Callable[[PackedBatch], Tensor]
"""Runs a batch through the decoder and returns the hidden states of its outputs."""


class Backend(ABC):
    device: torch.device
    weight_dtype: torch.dtype
    """The type in which the weights are loaded."""
    dtype: torch.dtype
    """The type of activations."""
    cache_share: float
    """How much of the free memory the cache takes by default."""
    group: Group | None = None
    """The tensor ranks that share the model."""
    states: StateCache | None = None
    """What `create_states` gave, if the model has recurrent layers."""
    quantizes = False
    """Whether `prepare` carries out `--quantization`, and keeps quantized matrices so whatever `--dtype` says."""
    groups_experts = True
    """Whether experts that are stored in floats become linear layers too, or stay stacked as transformers has them."""
    has_hybrid_cache = False
    """Whether the cache can give sliding layers a pool of their own, and let layers share keys and values."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def step_tokens(self, weight_count: int) -> int:
        """The token budget of a step, for a decoder with `weight_count` weights."""

    def prepare(self, model: nn.Module) -> None:
        """Make a freshly loaded model ready to run on the device. Some of its matrices may still be in their file."""
        read_into_torch(model, self.device, packed=True)
        model.to(self.device)

    def cache_dtype(self, layers: Sequence[AttentionLayer]) -> torch.dtype:
        return self.dtype

    def create_cache(self, layers: Sequence[AttentionLayer], page_count: int) -> PagedCache:
        return PlainCache(layers, page_count, self.device, self.dtype)

    def create_states(self, layers: Sequence[RecurrentLayer], slot_count: int) -> StateCache:
        return PlainStates(layers, slot_count, self.device)

    def create_step(self, decoder: nn.Module, layers: Sequence[AttentionLayer], cache: PagedCache, length: int) -> Step:
        """`length` is the longest sequence that the step will be given."""

        def step(batch: PackedBatch) -> Tensor:
            tokens, positions = torch.tensor([batch.tokens, batch.positions], device=self.device)
            recur = self.states.begin(batch) if self.states else None
            return run_decoder(decoder, tokens, positions, cache.begin(batch), len(layers), recur)[batch.outputs]

        return step

    def finish_checks(self, cache: PagedCache) -> bool:
        """Called after the start-up comparisons. Returns whether the arithmetic is less exact from now on."""
        return False

    def wait(self) -> None:  # noqa: B027 - The CPU has no queued work to wait for.
        """Return once the device has done what it was given."""

    def project(self, head: nn.Module, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        """Apply the output layer, or just its rows `tokens`."""
        if tokens is not None and isinstance(head, nn.Linear):
            return functional.linear(hidden, head.weight[tokens], None if head.bias is None else head.bias[tokens])
        logits: Tensor = head(hidden)
        return logits if tokens is None else logits[:, tokens]
