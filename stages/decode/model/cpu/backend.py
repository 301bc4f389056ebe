"""The CPU with the C kernels, falling back to torch's operators for whatever they do not cover."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....checkpoint import Checkpoint
from ...batch import SavedState
from ..attention import AttentionLayer, PagedCache
from ..backend import Backend, Step
from ..experts import stacked_weights
from ..options import ModelOptions
from ..packing import pack, pages_for
from ..probe import PROBE_PAGES, agree, probe_row, probe_tokens
from ..recurrent.layer import RecurrentLayer, StateCache
from .bindings import Kernels
from .build import KernelsUnavailableError, load_library
from .cache import KernelCache
from .fused.program import UnfusableError
from .fused.step import FusedStep
from .host import usable_cores
from .instructions import usable_sets
from .linear import PackedLinear
from .packer import Packer
from .plain import PlainCpuBackend
from .self_check import kernels_match_torch
from .states import KernelStates

log = logging.getLogger(__name__)

_INTEGER_GAIN = 3  # Integer products are about this many times faster than float32 ones.


def create_cpu_backend(checkpoint: Checkpoint, weight_dtype: torch.dtype, options: ModelOptions) -> Backend:
    threads = options.threads or usable_cores()
    if options.kernels:
        try:
            return KernelCpuBackend(checkpoint, weight_dtype, options, load_kernels(threads), threads)
        except KernelsUnavailableError as reason:
            log.warning("decoding several times slower, without the CPU kernels: %s", reason)
    return PlainCpuBackend(weight_dtype, threads)


def load_kernels(threads: int) -> Kernels:
    """Load the kernels for the fastest instruction set that this CPU has, that compiles, and that passes its check."""
    candidates = usable_sets(torch.cpu.get_capabilities())
    for instructions in candidates:
        try:
            kernels = Kernels(load_library(instructions))
            kernels.library.set_threads(threads)
            if not kernels_match_torch(kernels):
                raise KernelsUnavailableError("as built here they disagree with torch")
        except KernelsUnavailableError as reason:
            if instructions is candidates[-1]:
                raise
            log.warning("decoding more slowly, without the %s kernels: %s", instructions.name, reason)
        else:
            log.info("the CPU kernels use %s, on %d threads", instructions.name, threads)
            return kernels
    raise KernelsUnavailableError("this CPU has neither AVX2 nor NEON")


class KernelCpuBackend(PlainCpuBackend):
    """This backend computes in float32 until `finish_checks`, so that the start-up comparisons can be tight."""

    quantizes = True

    def __init__(
        self, checkpoint: Checkpoint, weight_dtype: torch.dtype, options: ModelOptions, kernels: Kernels, threads: int
    ) -> None:
        super().__init__(weight_dtype, threads)
        self._kernels = kernels
        self._fast = options.compute_dtype == "auto"
        self._packer = Packer(kernels, checkpoint, options.quantization, self._fast)
        self._in_integers = False

    def prepare(self, model: Any) -> None:
        torch.set_num_threads(self.threads)
        matrices = self._packer.pack(model, (self.group.rank, self.group.size) if self.group else (0, 1))
        self._in_integers = self._fast and 2 * sum(each.format.dtype is None for each in matrices) > len(matrices)
        model.float()
        # OpenMP's threads spin after each operator and would take the cores from ours. Stacked experts need them.
        if not stacked_weights(model):
            torch.set_num_threads(1)

    def step_tokens(self, weight_count: int) -> int:
        return super().step_tokens(weight_count // _INTEGER_GAIN if self._in_integers else weight_count)

    def cache_dtype(self, layers: Sequence[AttentionLayer]) -> torch.dtype:
        narrow = self._fast and self.weight_dtype != torch.float32 and self._covers(layers)
        return torch.float16 if narrow else torch.float32

    def create_cache(self, layers: Sequence[AttentionLayer], page_count: int) -> PagedCache:
        if self._covers(layers):
            cache = KernelCache(self._kernels, layers, page_count, self.cache_dtype(layers))
            cache.set_probing(True)
            return cache
        log.info("attention runs in torch: the CPU kernels do not cover this head size")
        torch.set_num_threads(self.threads)
        return super().create_cache(layers, page_count)

    def create_states(self, layers: Sequence[RecurrentLayer], slot_count: int) -> StateCache:
        if all(KernelStates.suits(self._kernels, layer) for layer in layers):
            return KernelStates(self._kernels, layers, slot_count)
        log.info("the recurrent layers run in torch: the CPU kernels do not cover their sizes")
        return super().create_states(layers, slot_count)

    def create_step(self, decoder: Any, layers: Sequence[AttentionLayer], cache: PagedCache, length: int) -> Step:
        modular, states = super().create_step(decoder, layers, cache, length), self.states
        if not isinstance(cache, KernelCache) or not isinstance(states, KernelStates | None):
            return modular
        try:
            fused = FusedStep(self._kernels, decoder, cache, states)
            if not _steps_agree(fused, modular, probe_tokens(decoder.config.vocab_size), length):
                raise UnfusableError("they compute more than their modules show")
        except UnfusableError as reason:
            log.info("the decoder's layers run module by module, and not fused: %s", reason)
            return modular
        log.info("the decoder's layers run fused in the CPU kernels")
        return fused

    def finish_checks(self, cache: PagedCache) -> bool:
        self._kernels.fast = self._fast
        if isinstance(cache, KernelCache):
            cache.set_probing(False)
        return self._fast

    def project(self, head: nn.Module, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        if tokens is not None and isinstance(head, PackedLinear):
            return head.columns(hidden, tokens)
        return super().project(head, hidden, tokens)

    def _covers(self, layers: Sequence[AttentionLayer]) -> bool:
        return all(KernelCache.suits(self._kernels, layer) for layer in layers)


def _steps_agree(fused: Step, modular: Step, tokens: list[int], length: int) -> bool:
    """Compare the steps at both ends of a sequence, because some models differ only at late positions."""
    far_pages = [0] * (pages_for(length) - 1) + [1]
    near = probe_row(tokens, 0, [0], len(tokens), SavedState(0, 0))
    batch = pack([near, probe_row(tokens[:1], length - 1, far_pages, 1, SavedState(1, length))], PROBE_PAGES)
    return all(map(agree, fused(batch), modular(batch)))
