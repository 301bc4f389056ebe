"""Short runs at start-up that compare one way of computing a model with a plainer one."""

from typing import Any

import torch
from torch import Tensor

from ..batch import Model, Row

PROBE_PAGES = 2
_LENGTH = 8


def probe_tokens(vocabulary_size: int) -> list[int]:
    return [vocabulary_size * (index + 1) // (2 * _LENGTH) for index in range(_LENGTH)]


def plain_logits(model: Any, tokens: list[int], device: torch.device) -> Tensor:
    """The logits of transformers' own forward pass over the whole sequence."""
    logits: Tensor = model(input_ids=torch.tensor([tokens], device=device), use_cache=False).logits
    return logits[0].float()


def paged_logits(model: Model, tokens: list[int]) -> Tensor:
    """Feed the tokens in two steps, the second after an unrelated row, to expose any state kept outside the pages."""
    half = len(tokens) // 2
    first = model.forward([Row(tokens[:half], 0, [0], half)])
    second = model.forward([Row(tokens[:-3:-1], 0, [1], 0), Row(tokens[half:], half, [0], len(tokens) - half)])
    return model.logits(torch.cat([first, second]))


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether they differ by no more than the rounding of arithmetic in `dtype` explains."""
    tolerance = 2e-4 if dtype == torch.float32 else 0.1
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
