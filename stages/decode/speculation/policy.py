"""Decides whether a draft token is worth feeding, from measured step times and acceptance rates."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

_COST_DECAY = 0.995  # Applied at each step.
_REFIT_STEPS = 8
_HOST_S_PER_DRAFT = 50e-6  # The host's time to propose, mask and check a draft token: the least that one can cost.
_LOWEST_BREAK_EVEN = 0.1
_FIRST_BREAK_EVEN = 0.9
_MARGIN = 1.5  # Draft tokens that only just broke even by the fit were measured to slow a full batch down.
_MAX_ROWS = 256  # A larger batch is limited by the host, so even looking for draft tokens costs more than they save.
_ACCEPTANCE_DECAY = 0.98  # Applied at each draft token of the same kind.
_PRIOR_WEIGHT = 3.0


class DraftKind(NamedTuple):
    """Where a draft token came from. Acceptance rates are tracked for each kind."""

    ngram_grade: int | None = None  # Grows with the length of the n-gram match.
    jump_forward_token: int | None = None  # The token that ends forced text, where the model may pick a longer one.


class StepCost:
    def __init__(self) -> None:
        self.break_even = _FIRST_BREAK_EVEN
        """The acceptance rate above which a draft token saves time: its cost divided by that of an ordinary token."""
        # One fit for each doubling of the batch: an extra token is nearly free in a small batch, but not in a full one.
        self._fits: defaultdict[int, _Fit] = defaultdict(_Fit)

    def record(self, *, rows: int, tokens: int, draws: int, seconds: float) -> None:
        fit = self._fits[(rows - 1).bit_length()]
        fit.add(rows, tokens, draws, seconds)
        self.break_even = fit.break_even if rows <= _MAX_ROWS else 1.0


class _Fit:
    """A least-squares fit of a step's time to a constant, its rows, its extra tokens and its extra logits."""

    def __init__(self) -> None:
        self.break_even = _FIRST_BREAK_EVEN
        self._gram = np.zeros((4, 4))
        self._moments = np.zeros(4)
        self._steps = 0

    def add(self, rows: int, tokens: int, draws: int, seconds: float) -> None:
        # Errors are relative to the step's time, so that a long prefill or a stall does not outweigh the other steps.
        features = np.array([1, rows, tokens - rows, max(0, draws - rows)]) / max(seconds, 1e-6)
        self._gram = _COST_DECAY * self._gram + features[:, None] * features
        self._moments = _COST_DECAY * self._moments + features
        self._steps += 1
        if self._steps % _REFIT_STEPS == 0:
            self._solve(rows)

    def _solve(self, rows: int) -> None:
        # The prior acts like one more step, in which each row had a draft token at no cost. It keeps the noise in a few
        # samples from deciding the fit, and has drafting tried again once the evidence against it has decayed.
        weight = self._gram[0, 0] * (1 - _COST_DECAY) / (1 - _COST_DECAY**self._steps)
        prior = np.diag([1e-3, 1e-3, rows**2, rows**2]) * weight
        fixed, row, token, draw = np.linalg.solve(self._gram + prior, self._moments).tolist()
        if (ordinary_s := fixed / rows + row) > 0:
            draft_s = _MARGIN * max(_HOST_S_PER_DRAFT, token + max(0, draw))
            self.break_even = max(_LOWEST_BREAK_EVEN, draft_s / ordinary_s)


class Acceptance:
    """The acceptance rate of each kind of draft token. A request's rates start from the engine's, `prior`."""

    def __init__(self, prior: "Acceptance | None" = None) -> None:
        self._prior = prior
        self._records: dict[DraftKind, tuple[float, float]] = {}

    def chance(self, kind: DraftKind) -> float:
        accepted, tried = self._records.get(kind, (0.0, 0.0))
        expected = self._prior.chance(kind) if self._prior else 0.5
        return (accepted + _PRIOR_WEIGHT * expected) / (tried + _PRIOR_WEIGHT)

    def record(self, kind: DraftKind, was_accepted: bool) -> None:
        accepted, tried = self._records.get(kind, (0.0, 0.0))
        self._records[kind] = _ACCEPTANCE_DECAY * accepted + was_accepted, _ACCEPTANCE_DECAY * tried + 1
        if self._prior:
            self._prior.record(kind, was_accepted)


def worth_feeding(chance: float, tokens_at_stake: int, break_even: float) -> bool:
    """An accepted draft token saves a step. A rejected one wastes its own work and that of forced tokens after it."""
    return chance * (1 - break_even) > (1 - chance) * break_even * tokens_at_stake
