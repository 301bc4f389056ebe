"""The CPU with the C kernels, falling back to torch's operators for whatever they do not cover."""

import logging
from collections.abc import Sequence
from ctypes import CDLL
from typing import Any

import torch
from torch import Tensor, nn

from ...batch import Row
from ..attention import AttentionLayer, PagedCache
from ..backend import Backend, Step
from ..packing import pack, pages_for
from ..probe import PROBE_PAGES, agree, probe_tokens
from .bindings import declare
from .build import KernelsUnavailableError, instruction_flags, load_library
from .cache import KernelCache
from .dense import FusedStep, has_dense_shape
from .host import Arena, usable_cores
from .linear import PackedLinear
from .plain import PlainCpuBackend
from .self_check import kernels_match_torch

log = logging.getLogger(__name__)


def create_cpu_backend(weight_dtype: torch.dtype, threads: int | None, *, kernels: bool) -> Backend:
    threads = threads or usable_cores()
    if kernels:
        try:
            return KernelCpuBackend(weight_dtype, threads, declare(load_library(instruction_flags())))
        except KernelsUnavailableError as reason:
            log.warning("decoding several times slower, without the CPU kernels: %s", reason)
    return PlainCpuBackend(weight_dtype, threads)


class KernelCpuBackend(PlainCpuBackend):
    def __init__(self, weight_dtype: torch.dtype, threads: int, kernels: CDLL) -> None:
        super().__init__(weight_dtype, threads)
        self._kernels = kernels
        self._arena = Arena()
        kernels.set_threads(threads)
        if not kernels_match_torch(kernels):
            raise KernelsUnavailableError("as built here they disagree with torch")

    def pack(self, linear: nn.Linear) -> nn.Module:
        return PackedLinear(self._kernels, linear.weight, linear.bias, self._arena)

    def create_cache(self, layers: Sequence[AttentionLayer], page_count: int) -> PagedCache:
        if all(KernelCache.suits(self._kernels, layer) for layer in layers):
            return KernelCache(self._kernels, layers, page_count)
        log.info("attention runs in torch: the CPU kernels do not cover this head size")
        return super().create_cache(layers, page_count)

    def create_step(self, decoder: Any, layers: Sequence[AttentionLayer], cache: PagedCache, length: int) -> Step:
        modular = super().create_step(decoder, layers, cache, length)
        if not isinstance(cache, KernelCache):
            return modular
        # OpenMP's threads spin after each operator and would take the cores from ours. Experts still need them.
        if all(parameter.ndim < 3 for parameter in decoder.parameters()):
            torch.set_num_threads(1)
        if has_dense_shape(decoder, cache):
            fused = FusedStep(self._kernels, decoder, cache)
            if _steps_agree(fused, modular, probe_tokens(decoder.config.vocab_size), length):
                log.info("the decoder's layers run fused in the CPU kernels")
                return fused
        return modular

    def project(self, head: nn.Module, hidden: Tensor, tokens: Tensor | None) -> Tensor:
        if tokens is not None and isinstance(head, PackedLinear):
            return head.columns(hidden, tokens)
        return super().project(head, hidden, tokens)


def _steps_agree(fused: Step, modular: Step, tokens: list[int], length: int) -> bool:
    """At the start of a sequence and at its last position, as some models change their ways only far along."""
    far_pages = [0] * (pages_for(length) - 1) + [1]
    batch = pack([Row(tokens, 0, [0], len(tokens)), Row(tokens[:1], length - 1, far_pages, 1)], PROBE_PAGES)
    return all(map(agree, fused(batch), modular(batch)))
