"""Chooses how the CPU runs a model."""

import torch

from ..backend import Backend
from .host import usable_cores
from .plain import PlainCpuBackend


def create_cpu_backend(weight_dtype: torch.dtype, threads: int | None) -> Backend:
    return PlainCpuBackend(weight_dtype, threads or usable_cores())
