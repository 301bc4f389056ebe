"""The three penalties and `logit_bias`, at a cost that does not depend on how long a request is.

Each request that uses them has a row in two vocabulary-wide tables on the device. A new token changes one entry.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ....schemas.job import Sampling
from ..device.transfer import upload

_Entry = tuple[int, int, float, float]  # Row, token, scale, offset.


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
    )


class PenaltyState:
    """One request's token counts. `tokens` is the request's own list, which grows."""

    def __init__(self, sampling: Sampling, tokens: list[int], prompt_length: int) -> None:
        self.sampling = sampling
        self.tokens = tokens
        self.counted_length = prompt_length
        self.counts: Counter[int] = Counter()  # Counts the output, but not the prompt.
        self.unwritten: set[int] = set()  # Counted but not in the tables, which a lack of memory can delay.

    def entry(self, row: int, token: int, count: int) -> _Entry:
        # Computed from the count, not accumulated, so that a resumed request gets exactly the same floats.
        sampling = self.sampling
        penalty = sampling.presence_penalty + sampling.frequency_penalty * count
        return row, token, sampling.repetition_penalty, sampling.logit_bias.get(token, 0.0) - penalty


class Penalties:
    def __init__(self, vocabulary_size: int) -> None:
        self._scales = torch.empty(0, vocabulary_size)
        self._offsets = torch.empty(0, vocabulary_size)
        self._row_of: dict[PenaltyState, int] = {}
        self._spare_rows: list[int] = []

    def release(self, state: PenaltyState) -> None:
        if state in self._row_of:
            self._spare_rows.append(self._row_of.pop(state))

    def apply(self, logits: Tensor, states: Sequence[PenaltyState], drafts: Sequence[Sequence[int]]) -> None:
        """Change each row of `logits` in place, counting its draft tokens as part of the output."""
        self._update_tables(states, logits.device)
        rows = upload([self._row_of[state] for state in states], np.int64, logits.device)
        scales, offsets = self._scales.index_select(0, rows), self._offsets.index_select(0, rows)
        drafted = [
            state.entry(row, token, state.counts[token] + count)
            for row, (state, draft) in enumerate(zip(states, drafts, strict=True))
            if draft
            for token, count in Counter(draft).items()
        ]
        _write(scales, offsets, drafted)
        if any(state.sampling.repetition_penalty != 1 for state in states):
            # A positive logit is divided and a negative one multiplied.
            offsets.addcmul_(logits.clamp(max=0), scales)
            logits.clamp_(min=0).div_(scales)
        logits.add_(offsets)

    def _update_tables(self, states: Sequence[PenaltyState], device: torch.device) -> None:
        for state in states:
            if state not in self._row_of:
                self._assign_row(state, device)
        entries = []
        for state in dict.fromkeys(states):
            new = state.tokens[state.counted_length :]
            state.counted_length += len(new)
            state.counts.update(new)
            state.unwritten.update(new)
            entries += [state.entry(self._row_of[state], each, state.counts[each]) for each in state.unwritten]
        _write(self._scales, self._offsets, entries)
        for state in states:
            state.unwritten.clear()

    def _assign_row(self, state: PenaltyState, device: torch.device) -> None:
        if not self._spare_rows:
            count, size = self._scales.shape
            extra = torch.empty(max(count, 4), size, device=device)
            self._scales, self._offsets = (torch.cat([old.to(device), extra]) for old in (self._scales, self._offsets))
            self._spare_rows += range(count, len(self._scales))
        row, sampling = self._spare_rows[-1], state.sampling
        scales, offsets = self._scales[row].fill_(1), self._offsets[row].zero_()
        if sampling.repetition_penalty != 1:
            seen = upload(state.tokens[: state.counted_length], np.int64, device)
            scales.index_fill_(0, seen, sampling.repetition_penalty)
        if sampling.logit_bias:
            biased = upload(list(sampling.logit_bias), np.int64, device)
            offsets[biased] = upload(list(sampling.logit_bias.values()), np.float32, device)
        self._row_of[state] = self._spare_rows.pop()


def _write(scales: Tensor, offsets: Tensor, entries: list[_Entry]) -> None:
    if entries:
        columns = np.array(entries).T
        rows, tokens = upload(columns[:2], np.int64, scales.device)
        scales[rows, tokens], offsets[rows, tokens] = upload(columns[2:], np.float32, scales.device)
