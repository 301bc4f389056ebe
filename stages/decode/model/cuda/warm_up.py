"""Samples in every way once at start, because CUDA compiles or loads each of torch's kernels at its first use."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import numpy as np
from torch import Tensor

from .....parsers.vocabulary import Vocabulary
from .....schemas.job import Sampling
from ....grammar.matcher import Bitmask
from ...batch import Model
from ...sampling.penalties import PenaltyState
from ...sampling.sampler import Draw, Sampler

_FEW_TOKENS = 32


def warm_sampler(logits: Callable[..., Tensor], hidden: Tensor, most_rows: int) -> None:
    """`logits` is as a model's, and `hidden` is one state."""
    size = logits(hidden).shape[1]
    pieces = (b" ",) * (size - 1) + (b"",)  # The last is padding, which has a kernel of its own.
    vocabulary = Vocabulary(pieces, {}, frozenset(), frozenset(), lambda _: [])
    sampler = Sampler(cast(Model, SimpleNamespace(logits=logits)), vocabulary)
    # Torch picks its kernels for sorting, selecting and summing by the number of rows.
    for rows in sorted({1, min(8, most_rows), most_rows}):
        kinds = _kinds_of_draw(np.full(-(-size // 32), -1, np.int32), size)
        for draw in kinds:
            sampler.start(hidden, [draw] * rows)
        sampler.start(hidden, kinds * -(-rows // len(kinds)))


def _kinds_of_draw(mask: Bitmask, size: int) -> list[Draw]:
    penalized = Sampling(max_tokens=1, repetition_penalty=1.1, presence_penalty=1, logit_bias={0: 1})
    plain = Sampling(max_tokens=1, temperature=1)
    return [
        Draw(0, Sampling(max_tokens=1, top_logprobs=5), 0),
        Draw(0, Sampling(max_tokens=1, temperature=1, top_p=0.9), 0),
        *(Draw(0, Sampling(max_tokens=1, temperature=1, top_k=top_k, top_p=0.9), 0) for top_k in (20, 50, 200)),
        Draw(0, penalized, 1, penalty_state=PenaltyState(penalized, [0, 1], 1), draft=[0]),
        Draw(0, plain, 0, mask),
        *(Draw(0, plain, 0, mask, np.arange(min(count, size))) for count in (2, _FEW_TOKENS)),
    ]
