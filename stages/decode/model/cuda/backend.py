"""An NVIDIA GPU. Each fast path is tried at start, and left out with a warning unless it matches a plainer one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .....schemas.errors import SetupError
from ...device.driver import gpu_obstacle, warn_of_unused_gpu
from ..attention import AttentionLayer, PagedCache, run_decoder
from ..backend import Backend, Step
from ..block_modules import read_into_torch
from ..experts import GroupedExperts
from ..options import ModelOptions
from ..packing import PAGE_SIZE
from ..plain_cache import PlainCache
from ..probe import PROBE_PAGES
from .capture import GraphRecorder
from .self_check import CHECK_LENGTH, CHECK_PAGES, attention_agrees, steps_agree
from .steps import EagerStep, GraphStep, Record
from .tiling import Processors
from .warm_up import warm_sampler

if TYPE_CHECKING:
    from .cache import TritonCache
    from .dense import FusedDecoder

log = logging.getLogger(__name__)

T = TypeVar("T")

_STEP_TOKENS = 2048
_UTILIZATION = 0.9
# Kept out of the pool: a step's activations and the graphs', and the sampler's copies of 128 rows of logits.
_WORKING_VALUES_PER_WIDTH = 32 * _STEP_TOKENS
_WORKING_BYTES_PER_LOGIT = 8 * 128 * 4


def create_cuda_backend(index: int, dtype: torch.dtype | None, options: ModelOptions) -> Backend:
    """The calling thread must be the one that steps the model: Triton launches on a thread's current device."""
    require_gpus(index, 1)
    torch.cuda.set_device(index)
    properties = torch.cuda.get_device_properties(index)
    dtype = dtype or (torch.bfloat16 if properties.major >= 8 else torch.float16)
    # Torch has this property, and its type stubs leave it out.
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    processors = Processors(properties.multi_processor_count, shared_bytes)
    return CudaBackend(torch.device("cuda", index), dtype, options, processors)


def has_usable_gpu() -> bool:
    """Warns where there is a GPU that torch cannot use."""
    if not (usable := torch.cuda.is_available()):
        warn_of_unused_gpu(torch.version.cuda)
    return usable


def require_gpus(first: int, count: int) -> None:
    # Torch counts GPUs by another way than it starts them, so it also counts those that it cannot start.
    if not torch.cuda.is_available() and (obstacle := gpu_obstacle(torch.version.cuda)):
        raise SetupError(f"the device cuda:{first} cannot be used: {obstacle}")
    if first + count > (present := torch.cuda.device_count()):
        flags = "--device" if count == 1 else "--device or --tensor-parallel-size"
        raise SetupError(f"there is no device cuda:{first + count - 1}: torch sees {present} GPUs; change {flags}")


class CudaBackend(Backend):
    cache_share = 1.0
    groups_experts = False

    def __init__(self, device: torch.device, dtype: torch.dtype, options: ModelOptions, processors: Processors) -> None:
        self.device = device
        self.dtype = self.weight_dtype = dtype
        self._options = options
        self._processors = processors
        self.has_hybrid_cache = not options.kernels  # The Triton cache has one page table for all layers.
        self._dense: FusedDecoder | None = None
        self._working_bytes = 0

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * (self._options.memory_share or _UTILIZATION)) - torch.cuda.memory_reserved(self.device)
        return max(0, min(free, allowed) - self._working_bytes)

    def step_tokens(self, weight_count: int) -> int:
        return _STEP_TOKENS

    def prepare(self, model: Any) -> None:
        config = model.config.get_text_config()
        activations = config.hidden_size * _WORKING_VALUES_PER_WIDTH * self.dtype.itemsize
        self._working_bytes = activations + config.vocab_size * _WORKING_BYTES_PER_LOGIT
        read_into_torch(model, self.device, packed=True)
        if self._options.kernels:
            try:
                from .dense import FusedDecoder, is_dense
            except ImportError:
                log.debug("Triton failed to load", exc_info=True)  # The cache's self-check gives the warning.
            else:
                decoder = model.get_decoder()
                self._dense = FusedDecoder(decoder, self.device) if is_dense(decoder) else None
        super().prepare(model)
        self._warm_sampler(model.get_output_embeddings())

    def create_cache(self, layers: Sequence[AttentionLayer], page_count: int) -> PagedCache:
        def check() -> bool:
            small = partial(self._triton_cache, page_count=CHECK_PAGES, length=CHECK_LENGTH)
            return attention_agrees(small, layers, self.device, self.dtype)

        if self._options.kernels and self._attempt("the attention kernels", check):
            return self._triton_cache(layers, page_count, max(self._options.max_model_len, PROBE_PAGES * PAGE_SIZE))
        return super().create_cache(layers, page_count)

    def create_step(self, decoder: Any, layers: Sequence[AttentionLayer], cache: Any, length: int) -> Step:
        # Recurrent layers and grouped experts launch other kernels for each batch, which no graph could replay.
        if (
            isinstance(cache, PlainCache)
            or self.states
            or any(isinstance(each, GroupedExperts) for each in decoder.modules())
        ):
            return super().create_step(decoder, layers, cache, length)
        eager = EagerStep(partial(run_decoder, decoder, layer_count=len(layers)), cache)

        def checked(fast: Callable[..., Any]) -> Any:
            return steps_agree(fast, eager, decoder.config.vocab_size, self.dtype) and fast

        if dense := self._dense:
            fused = EagerStep(partial(dense.run, layers), cache)
            eager = self._attempt("the fused layers", lambda: checked(fused)) or eager
        if self.group:
            return eager  # A capture that failed on one rank alone would leave the others waiting in a collective.
        graphs: Step | None = self._attempt("CUDA graphs", lambda: checked(GraphStep(eager, self.recorder())))
        return graphs or eager

    def recorder(self) -> Record:
        return GraphRecorder()

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def _warm_sampler(self, head: Any) -> None:
        def logits(hidden: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
            return self.project(head, hidden, tokens).float()

        warm_sampler(logits, head.weight.new_ones(1, head.in_features), self._options.max_num_seqs)

    def _triton_cache(self, layers: Sequence[AttentionLayer], page_count: int, length: int) -> TritonCache:
        from .cache import TritonCache

        limits = {"most_rows": self._options.max_num_seqs, "length": length}
        return TritonCache(layers, page_count, self.device, self.dtype, **limits, processors=self._processors)

    def _attempt(self, path: str, check: Callable[[], T]) -> T | None:
        """Return the check's result, or warn and return None if it fails on any tensor rank."""
        outcome, reason = None, "their self-check failed on another tensor rank"
        try:
            if not (outcome := check()):
                reason = "their results differ from the plain path's"
        except Exception as error:
            log.debug("the self-check of %s failed", path, exc_info=True)
            reason = f"their self-check failed ({type(error).__name__}; --log-level debug shows where)"
        try:
            self.wait()
        except RuntimeError as error:
            # After a fault such as an illegal address, CUDA refuses all further work from this process.
            raise SetupError(
                f"the self-check of {path} left {self.device} unusable; start with --no-kernels"
            ) from error
        # Later self-checks hold collectives, so every rank has to take the same path.
        if self.group.least(int(bool(outcome))) if self.group else outcome:
            return outcome
        log.warning("decoding more slowly, without %s: %s", path, reason)
        return None
