"""The kernels were built by a compiler and for a CPU that we may never have seen, so they are tried before use."""

import torch
from torch import Tensor

from ...batch import Row, SavedState
from ..attention import AttentionLayer
from ..formats import Format
from ..packing import pack
from ..plain_cache import PlainCache
from ..probe import agree, probe_row
from ..recurrent.layer import RecurrentLayer, Rule
from ..recurrent.plain_states import PlainStates
from .bindings import Kernels
from .cache import KernelCache
from .linear import PackedLinear
from .matrix import PackedMatrix
from .states import KernelStates

_OUTPUTS, _INPUTS = 40, 768


def kernels_match_torch(kernels: Kernels) -> bool:
    generator = torch.Generator().manual_seed(0)
    checked = Kernels(kernels.library)
    return (
        all(_products_match(checked, format, generator) for format in Format)
        and all(_attention_matches(checked, dtype, generator) for dtype in (torch.float32, torch.float16))
        and all(_recurrence_matches(checked, rule, generator) for rule in Rule)
    )


def random_recurrent_layer(rule: Rule, generator: torch.Generator) -> RecurrentLayer:
    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator) / 2

    if rule is Rule.CONVOLUTION:
        return RecurrentLayer(rule=rule, taps=noise(3, 80))
    heads, key_heads, key_size, value_size = 4, 2, 32, 80
    convolved = 2 * key_heads * key_size + heads * value_size
    return RecurrentLayer(
        rule=rule,
        taps=noise(4, convolved),
        bias=noise(convolved),
        activates=True,
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
        rates=-noise(heads).abs(),
        step_biases=noise(heads),
        skips=noise(heads) if rule is Rule.MAMBA2 else None,
    )


def _recurrence_matches(kernels: Kernels, rule: Rule, generator: torch.Generator) -> bool:
    layers = [random_recurrent_layer(rule, generator)]
    batch = pack([probe_row([0] * 9, 0, [0], 0, SavedState(0, 9))], 1)
    inputs = torch.randn(9, layers[0].channels, generator=generator)
    fast, plain = KernelStates(kernels, layers, 1), PlainStates(layers, 1, torch.device("cpu"))
    return agree(fast.begin(batch)(0, inputs), plain.begin(batch)(0, inputs))


def _products_match(kernels: Kernels, format: Format, generator: torch.Generator) -> bool:
    packed = PackedMatrix(kernels, format, _OUTPUTS, _INPUTS)
    packed.panels = torch.empty(packed.size, dtype=torch.uint8)
    if format.dtype:
        weights = torch.randn(_OUTPUTS, _INPUTS, generator=generator).to(format.dtype)
        packed.fill(weights)
    else:
        # Without the top bit of its exponent, any field that is read as a float16 scale is a small number.
        fields = torch.randint(-(2**15), 2**15, (_OUTPUTS, format.row_bytes(_INPUTS) // 2), generator=generator)
        packed.fill((fields & ~0x4000).short().view(torch.uint8))
        weights = packed.rows(torch.arange(_OUTPUTS))
    # Rounding to 8 bits or to bfloat16 leaves these inputs as they are.
    inputs = torch.randint(-127, 128, (17, _INPUTS), generator=generator).float()
    inputs[:, ::32] = 127
    expected, linear = inputs @ weights.float().T, PackedLinear(packed)
    for kernels.fast in (False, True):
        together = linear(inputs)
        if not agree(together, expected):
            return False
        if not all(torch.equal(linear(inputs[:rows]), together[:rows]) for rows in range(1, len(inputs))):
            return False
    return True


def _attention_matches(kernels: Kernels, dtype: torch.dtype, generator: torch.Generator) -> bool:
    def noise(heads: int) -> Tensor:
        return torch.randn(70, heads, 80, generator=generator).to(dtype).float()

    layers = [AttentionLayer(heads=4, kv_heads=2, key_size=80, value_size=80, scale=0.1)]
    batch = pack([Row([0] * 70, 0, [4, 3, 2, 1, 0], 0)], 5)
    states = noise(4), noise(2), noise(2)
    fast, plain = KernelCache(kernels, layers, 5, dtype), PlainCache(layers, 5, torch.device("cpu"), torch.float32)
    return agree(fast.begin(batch)(0, *states), plain.begin(batch)(0, *states))
