"""A linear layer and an embedding table that hold quantized blocks, and expand a part at a time with torch."""

import logging
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn import functional

from .dequantize import dequantize
from .formats import Format
from .loading.blocks import rounded_to_q8_0
from .loading.stored import StoredMatrix, stored_matrices

log = logging.getLogger(__name__)

_EXPANDED_AT_ONCE = 2**24  # In weights. Expanding makes several temporary tensors of its result's size.


class BlockModule(nn.Module):
    weight: Tensor
    """Empty. Models read its type to cast their inputs."""

    def __init__(self, blocks: nn.Parameter, format: Format, dtype: torch.dtype) -> None:
        super().__init__()
        self.blocks, self.format = blocks, format
        self.register_buffer("weight", torch.empty(0, dtype=dtype), persistent=False)


class BlockLinear(BlockModule):
    def __init__(self, blocks: nn.Parameter, format: Format, original: nn.Linear) -> None:
        super().__init__(blocks, format, original.weight.dtype)
        self.in_features, self.out_features, self.bias = original.in_features, original.out_features, original.bias

    def forward(self, inputs: Tensor) -> Tensor:
        parts = self.blocks.split(max(1, _EXPANDED_AT_ONCE // self.in_features))
        outputs = torch.cat(
            [functional.linear(inputs, dequantize(part, self.format).to(inputs.dtype)) for part in parts], -1
        )
        return outputs if self.bias is None else outputs + self.bias.to(inputs.dtype)


class BlockEmbedding(BlockModule):
    def __init__(self, blocks: nn.Parameter, format: Format, original: nn.Module) -> None:
        assert isinstance(original, nn.Embedding)
        super().__init__(blocks, format, original.weight.dtype)
        self.scale: float = getattr(original, "scalar_embed_scale", 1.0)

    def forward(self, tokens: Tensor) -> Tensor:
        rows = torch.unflatten(dequantize(self.blocks[tokens.flatten()], self.format), 0, tokens.shape)
        return (rows * self.scale).to(self.weight.dtype)


def read_into_torch(model: nn.Module, device: torch.device, *, packed: bool) -> None:
    """Read each matrix that is still in its file: as blocks if it is quantized and `packed`, and else as floats."""
    held: Counter[bool] = Counter()
    as_stored = 0
    for weight, (stored, users) in stored_matrices(model).items():
        if packed and (found := _blocks_of(stored)):
            blocks = nn.Parameter(found[0].to(device), requires_grad=False)
            for name in users:
                original = model.get_submodule(name)
                if isinstance(original, nn.Linear):
                    model.set_submodule(name, BlockLinear(blocks, found[1], original))
                else:
                    model.set_submodule(name, BlockEmbedding(blocks, found[1], original))
            held[True] += blocks.nbytes
        else:
            weight.data = stored.values().to(device, weight.dtype)
            del weight.__dict__["stored"]
            held[False] += weight.nbytes * stored.is_quantized
            as_stored += stored.nbytes * stored.is_quantized
    if held[True]:
        log.info(
            "%.2f GB of weights stay packed, and are expanded for each step; name a --dtype to expand them once",
            held[True] / 1e9,
        )
    if held[False] and not packed:
        log.warning(
            "with --dtype or tensor ranks, %.2f GB of quantized weights become %.2f", as_stored / 1e9, held[False] / 1e9
        )


def _blocks_of(stored: StoredMatrix) -> tuple[Tensor, Format] | None:
    if stored.format and stored.is_quantized:
        return stored.read(), stored.format
    if stored.is_quantized and stored.shape[1] % Format.Q8_0.block_weights == 0:
        return rounded_to_q8_0(stored.values()), Format.Q8_0
    return None
