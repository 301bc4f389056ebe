"""The kernels were built by a compiler and for a CPU that we may never have seen, so they are tried before use."""

from ctypes import CDLL

import torch

from ...batch import Row
from ..attention import AttentionLayer
from ..packing import pack
from ..plain_cache import PlainCache
from ..probe import agree
from .bindings import FORMATS
from .cache import KernelCache
from .host import Arena
from .linear import PackedLinear


def kernels_match_torch(kernels: CDLL) -> bool:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    inputs, arena = noise(17, 40), Arena()
    for weight in map(noise(70, 40).to, FORMATS):
        if not agree(PackedLinear(kernels, weight, None, arena)(inputs), inputs @ weight.float().T):
            return False
    layers = [AttentionLayer(heads=4, kv_heads=2, key_size=80, value_size=80, scale=0.1)]
    batch = pack([Row([0] * 70, 0, [4, 3, 2, 1, 0], 0)], 5)
    states = noise(70, 4, 80), noise(70, 2, 80), noise(70, 2, 80)
    fast, plain = KernelCache(kernels, layers, 5), PlainCache(layers, 5, torch.device("cpu"), torch.float32)
    return agree(fast.begin(batch)(0, *states), plain.begin(batch)(0, *states))
