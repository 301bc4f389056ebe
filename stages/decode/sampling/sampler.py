"""From hidden states to tokens: logits, penalties, masks and selection. A step waits for the device only once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from ....parsers.vocabulary import Vocabulary
from ....schemas.job import Sampling
from ....schemas.tokens import TokenLogprobs
from ...grammar.bitmask import TokenIds
from ...grammar.matcher import Bitmask
from ..batch import Model
from ..device.transfer import download, upload
from .penalties import Penalties, PenaltyState
from .selection import NO_TOKEN, choose

_Sampled = tuple[Tensor, Tensor | None, tuple[Tensor, ...]]
"""The tokens, their chances, and the three parts of their logprobs."""
_ROWS_ON_A_CPU, _LOGITS_ON_A_CPU = 8, 400_000  # A CPU samples at least this many of each at once.
_ROWS_AT_ONCE = 128  # Bounds the memory that logits take.
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(slots=True)
class Draw:
    """One position to sample. The sampler fills in `token` and `logprobs`."""

    hidden_row: int
    sampling: Sampling
    position: int
    """Counted from the first token of the output."""
    mask: Bitmask | None = None
    legal: TokenIds | None = None
    """The mask's tokens, where they are few enough that only their logits are worth computing."""
    penalty_state: PenaltyState | None = None
    draft: Sequence[int] = ()
    """The lookahead tokens between the request's last token and this position."""
    token: int = NO_TOKEN
    logprobs: TokenLogprobs | None = None
    chance: float = 1.0
    """With `field_confidence`: the token's probability among the legal ones, at temperature 1."""


class SamplerOutput:
    """The sampled tokens, which the device may still be computing."""

    def __init__(self, draws: list[Draw], tokens: Tensor, chances: list[Tensor], scores: list[Tensor]) -> None:
        """`scores` has three tensors for each group of draws that reports logprobs."""
        self.draws, self.tokens, self._has_chances = draws, tokens, bool(chances)
        self._wait = download([tokens, *scores, *([torch.cat(chances)] if chances else [])])

    def read(self) -> None:
        """Wait for the device, and fill in each draw's `token` and `logprobs`."""
        tokens, *scores = self._wait()
        for draw, token in zip(self.draws, tokens, strict=True):
            draw.token = token
        if self._has_chances:
            rated = (draw for draw in self.draws if draw.sampling.field_confidence)
            for draw, chance in zip(rated, scores.pop(), strict=True):
                draw.chance = round(chance, 5) if math.isfinite(chance) else 0.0
        if scores:
            scored = [draw for draw in self.draws if draw.sampling.top_logprobs is not None]
            for draw, *score in zip(scored, *(chain(*scores[part::3]) for part in range(3)), strict=True):
                _report(draw, *score)


class Sampler:
    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self.penalties = Penalties(len(vocabulary))
        self._model = model
        self._size = len(vocabulary)
        self._padding = torch.tensor(padding_tokens(vocabulary), dtype=torch.int64)
        # What to add to eight neighbouring logits, for each value of their byte in a mask.
        self._byte_offsets = torch.where((torch.arange(256)[:, None] >> torch.arange(8)) & 1 == 1, 0.0, -math.inf)

    def sample(self, hidden: Tensor, draws: Sequence[Draw]) -> None:
        self.start(hidden, draws).read()

    @torch.inference_mode()
    def start(self, hidden: Tensor, draws: Sequence[Draw]) -> SamplerOutput:
        self._padding, self._byte_offsets = self._padding.to(hidden.device), self._byte_offsets.to(hidden.device)
        wide = [draw for draw in draws if not _is_narrow(draw)]
        narrow = [draw for draw in draws if _is_narrow(draw)] if len(wide) < len(draws) else []
        groups = [kind[at : at + _ROWS_AT_ONCE] for kind in (wide, narrow) for at in range(0, len(kind), _ROWS_AT_ONCE)]
        results = [result for group in groups for result in self._sample_group(hidden, group)]
        chances = [each for _, each, _ in results if each is not None]
        scores = [part for _, _, parts in results for part in parts]
        return SamplerOutput(wide + narrow, torch.cat([tokens for tokens, _, _ in results]), chances, scores)

    def _sample_group(self, hidden: Tensor, draws: list[Draw]) -> list[_Sampled]:
        logits = self._logits(hidden[upload([draw.hidden_row for draw in draws], np.int64, hidden.device)], draws)
        # Sampling makes several copies of the logits. On a CPU, those of a few rows take little memory and stay cached.
        few = max(_ROWS_ON_A_CPU, _LOGITS_ON_A_CPU // self._size, torch.get_num_threads())
        rows = few if logits.is_cpu else len(draws)
        return [self._sample_rows(logits[at : at + rows], draws[at : at + rows]) for at in range(0, len(draws), rows)]

    def _sample_rows(self, logits: Tensor, draws: list[Draw]) -> _Sampled:
        device = logits.device
        scored = [row for row, draw in enumerate(draws) if draw.sampling.top_logprobs is not None]
        if scored:
            scored_rows = upload(scored, np.int64, device)
            logprobs = logits[scored_rows].log_softmax(1).index_fill_(1, self._padding, -math.inf)
        self._penalize(logits, draws)
        self._mask(logits, draws)
        if rated := [row for row, draw in enumerate(draws) if draw.sampling.field_confidence]:
            rated_rows = upload(rated, np.int64, device)
            among_legal = logits[rated_rows].softmax(1)
        tokens = choose(logits, [draw.sampling for draw in draws], [draw.position for draw in draws])
        chances = among_legal.gather(1, tokens[rated_rows, None].clamp(min=0))[:, 0] if rated else None
        if not scored:
            return tokens, chances, ()
        top = logprobs.topk(min(self._size, max(draw.sampling.top_logprobs or 0 for draw in draws)))
        chosen = logprobs.gather(1, tokens[scored_rows, None].clamp(min=0))[:, 0]
        return tokens, chances, (chosen, top.indices, top.values)

    def _logits(self, hidden: Tensor, draws: list[Draw]) -> Tensor:
        if not _is_narrow(draws[0]):
            # A config.json that states no `vocab_size` leaves the vocabulary without the model's padding.
            return self._model.logits(hidden)[:, : self._size].contiguous()
        # Spread to the full width, so that the sampled token does not depend on how its logits were computed.
        logits = torch.full((len(draws), self._size), -math.inf, device=hidden.device)
        wanted = np.unique(np.concatenate([draw.legal for draw in draws if draw.legal is not None]))
        if len(wanted):
            columns = upload(wanted, np.int64, hidden.device)
            logits.index_copy_(1, columns, self._model.logits(hidden, columns))
        return logits

    def _penalize(self, logits: Tensor, draws: list[Draw]) -> None:
        states = [draw.penalty_state for draw in draws if draw.penalty_state]
        drafts = [draw.draft for draw in draws if draw.penalty_state]
        if len(states) == len(draws):
            self.penalties.apply(logits, states, drafts)
        elif states:
            rows = upload([row for row, draw in enumerate(draws) if draw.penalty_state], np.int64, logits.device)
            part = logits.index_select(0, rows)
            self.penalties.apply(part, states, drafts)
            logits.index_copy_(0, rows, part)

    def _mask(self, logits: Tensor, draws: list[Draw]) -> None:
        if len(self._padding):
            logits.index_fill_(1, self._padding, -math.inf)
        masks = [draw.mask for draw in draws if draw.mask is not None]
        if not masks:
            return
        mask_bytes = upload(np.stack(masks).view(np.uint8), np.uint8, logits.device)
        offsets = embedding(mask_bytes.int(), self._byte_offsets).flatten(1)[:, : self._size]
        if len(masks) == len(draws):
            logits.add_(offsets)
        else:
            rows = [row for row, draw in enumerate(draws) if draw.mask is not None]
            logits.index_add_(0, upload(rows, np.int64, logits.device), offsets)


def padding_tokens(vocabulary: Vocabulary) -> list[int]:
    """The ids that only pad the vocabulary, and have no text. They are never sampled."""
    return [token for token, piece in enumerate(vocabulary.pieces) if not piece and token not in vocabulary.end_tokens]


def _is_narrow(draw: Draw) -> bool:
    """Whether only the logits of the draw's few legal tokens are needed."""
    return draw.legal is not None and draw.sampling.top_logprobs is None


def _report(draw: Draw, logprob: float, top_tokens: list[int], top_logprobs: list[float]) -> None:
    if math.isnan(logprob):
        draw.token = NO_TOKEN
        return
    top = [pair for pair in zip(top_tokens, top_logprobs, strict=True) if pair[1] > -math.inf]
    draw.logprobs = TokenLogprobs(logprob=max(logprob, _LOWEST_LOGPROB), top=tuple(top[: draw.sampling.top_logprobs]))
