"""The three penalties and `logit_bias`, at a cost that does not depend on how long a sequence is.

Each sequence that uses them has a row in two vocabulary-wide tables on the device. A new token changes one entry.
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


class History:
    """What one sequence has said, read from its growing list of tokens."""

    def __init__(self, sampling: Sampling, tokens: list[int], prompt_length: int) -> None:
        self.sampling = sampling
        self.tokens = tokens
        self.read = prompt_length
        self.counts: Counter[int] = Counter()  # Of the output alone.
        self.unwritten: set[int] = set()  # Counted, but the step ran out of memory before the tables had them.

    def entry(self, row: int, token: int, count: int) -> _Entry:
        # From the count and not by accumulation, so that a resumed sequence gets the very same numbers.
        sampling = self.sampling
        penalty = sampling.presence_penalty + sampling.frequency_penalty * count
        return row, token, sampling.repetition_penalty, sampling.logit_bias.get(token, 0.0) - penalty


class Penalties:
    def __init__(self, vocabulary_size: int) -> None:
        self._scales = torch.empty(0, vocabulary_size)
        self._offsets = torch.empty(0, vocabulary_size)
        self._row_of: dict[History, int] = {}
        self._spare_rows: list[int] = []

    def release(self, history: History) -> None:
        if history in self._row_of:
            self._spare_rows.append(self._row_of.pop(history))

    def apply(self, logits: Tensor, histories: Sequence[History], drafts: Sequence[Sequence[int]]) -> None:
        """Change each row of `logits` in place, as if its drafted tokens had been said too."""
        self._catch_up(histories, logits.device)
        rows = upload([self._row_of[history] for history in histories], np.int64, logits.device)
        scales, offsets = self._scales.index_select(0, rows), self._offsets.index_select(0, rows)
        drafted = [
            history.entry(row, token, history.counts[token] + count)
            for row, (history, draft) in enumerate(zip(histories, drafts, strict=True))
            if draft
            for token, count in Counter(draft).items()
        ]
        _write(scales, offsets, drafted)
        if any(history.sampling.repetition_penalty != 1 for history in histories):
            # A positive logit is divided and a negative one multiplied.
            offsets.addcmul_(logits.clamp(max=0), scales)
            logits.clamp_(min=0).div_(scales)
        logits.add_(offsets)

    def _catch_up(self, histories: Sequence[History], device: torch.device) -> None:
        for history in histories:
            if history not in self._row_of:
                self._seat(history, device)
        entries = []
        for history in dict.fromkeys(histories):
            new = history.tokens[history.read :]
            history.read += len(new)
            history.counts.update(new)
            history.unwritten.update(new)
            entries += [history.entry(self._row_of[history], each, history.counts[each]) for each in history.unwritten]
        _write(self._scales, self._offsets, entries)
        for history in histories:
            history.unwritten.clear()

    def _seat(self, history: History, device: torch.device) -> None:
        if not self._spare_rows:
            count, size = self._scales.shape
            extra = torch.empty(max(count, 4), size, device=device)
            self._scales, self._offsets = (torch.cat([old.to(device), extra]) for old in (self._scales, self._offsets))
            self._spare_rows += range(count, len(self._scales))
        row, sampling = self._spare_rows[-1], history.sampling
        scales, offsets = self._scales[row].fill_(1), self._offsets[row].zero_()
        if sampling.repetition_penalty != 1:
            scales.index_fill_(0, upload(history.tokens[: history.read], np.int64, device), sampling.repetition_penalty)
        if sampling.logit_bias:
            biased = upload(list(sampling.logit_bias), np.int64, device)
            offsets[biased] = upload(list(sampling.logit_bias.values()), np.float32, device)
        self._row_of[history] = self._spare_rows.pop()


def _write(scales: Tensor, offsets: Tensor, entries: list[_Entry]) -> None:
    if entries:
        columns = np.array(entries).T
        rows, tokens = upload(columns[:2], np.int64, scales.device)
        scales[rows, tokens], offsets[rows, tokens] = upload(columns[2:], np.float32, scales.device)
