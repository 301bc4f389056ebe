"""Finds a pattern of tokens that repeats at the end of the output, at a cost that does not grow with the output."""

import numpy as np

from ....schemas.job import Repetition


class LoopDetector:
    def __init__(self, limits: Repetition) -> None:
        self._sizes = np.arange(1, limits.max_pattern_size + 1)
        self._count = limits.min_count
        # A pattern of some size has come `min_count` times when so many tokens in a row equal the one that far back.
        self._needed = np.where(self._sizes >= limits.min_pattern_size, self._sizes * (limits.min_count - 1), 2**62)
        self.reset()

    def reset(self) -> None:
        self._recent = np.full(len(self._sizes), -1)  # The newest comes first.
        self._matches = np.zeros(len(self._sizes), np.int64)

    def add(self, token: int) -> int:
        """How many of the last tokens are a loop, or 0."""
        self._matches = (self._matches + 1) * (self._recent == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        found = np.flatnonzero(self._matches >= self._needed)
        return int(self._sizes[found[0]]) * self._count if len(found) else 0
