"""Stand-ins for torch modules that keep 16-bit weights and compute in float32, with torch's operators alone."""

import torch
from torch import Tensor, nn

_FLOAT16_SPACING = 2**-24  # Between its smallest numbers. bfloat16 weights in range move by at most half of it.


class WideningEmbedding(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.table = embedding.weight.detach().clone()  # The original may keep the whole checkpoint file mapped.
        self.scale: float = getattr(embedding, "scalar_embed_scale", 1.0)

    @staticmethod
    def can_replace(embedding: nn.Module) -> bool:
        return type(embedding) is nn.Embedding or hasattr(embedding, "scalar_embed_scale")

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, self.table).float().mul_(self.scale)


class Float16Linear(nn.Module):
    """FBGEMM's packed float16 weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # Some models read its type to cast their inputs.
        bias = None if linear.bias is None else linear.bias.float()
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.float(), bias)

    @staticmethod
    def can_replace(linear: nn.Linear) -> bool:
        # torch has deprecated these operators, and only its x86 builds have them.
        if torch.backends.quantized.engine not in ("x86", "fbgemm"):
            return False
        if not hasattr(torch.ops.quantized, "linear_prepack_fp16") or linear.weight.dtype == torch.float32:
            return False
        return bool((linear.weight.half().float() - linear.weight.float()).abs().max() < _FLOAT16_SPACING)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self._packed)
        return outputs
