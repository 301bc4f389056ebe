"""Short runs at start-up that compare one way of computing a model with a plainer one."""

from typing import Any

import torch
from torch import Tensor

from ..batch import Model, Row, SavedState, StateUse

PROBE_PAGES = PROBE_SLOTS = 2
_LENGTH = 8


def probe_tokens(vocabulary_size: int) -> list[int]:
    return [vocabulary_size * (index + 1) // (2 * _LENGTH) for index in range(_LENGTH)]


def plain_logits(model: Any, tokens: list[int], device: torch.device) -> Tensor:
    """The logits of transformers' own forward pass over the whole sequence."""
    logits: Tensor = model(input_ids=torch.tensor([tokens], device=device), use_cache=False).logits
    return logits[0].float()


def probe_row(
    tokens: list[int], start: int, pages: list[int], outputs: int, save: SavedState, source: SavedState | None = None
) -> Row:
    """A row that suits any model."""
    return Row(tokens, start, pages, outputs, pages, StateUse(source, [save]))


def paged_logits(model: Model, tokens: list[int]) -> Tensor:
    """Feed the tokens in two steps, the second after an unrelated row, to expose any state kept outside the caches."""
    half = len(tokens) // 2
    saved = SavedState(0, half - 1)
    first = model.forward([probe_row(tokens[:half], 0, [0], half, saved)])
    unrelated = probe_row(tokens[:-3:-1], 0, [1], 0, SavedState(1, 2))
    second = model.forward([unrelated, probe_row(tokens[half:], half, [0], len(tokens) - half, saved, source=saved)])
    return model.logits(torch.cat([first, second]))


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether they differ by no more than the rounding of arithmetic in `dtype` explains."""
    tolerance = 2e-4 if dtype == torch.float32 else 0.1
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
