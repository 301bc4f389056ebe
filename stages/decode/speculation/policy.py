"""Whether a guess is worth feeding, from what steps have cost and how often guesses were right."""

from collections import defaultdict

import numpy as np

_COST_MEMORY = 0.995  # For each step.
_REFIT_STEPS = 8
_HOST_S_PER_GUESS = 50e-6  # Finding, planning and judging one: the least that a guess can cost.
_LOWEST_BREAK_EVEN = 0.1
_FIRST_BREAK_EVEN = 0.9
_MARGIN = 1.5  # Guesses that only just paid by the fit were measured to slow a full batch down.
_MOST_ROWS = 256  # A larger batch waits for the host, where even looking for guesses costs more than they save.
_ACCEPTANCE_MEMORY = 0.98  # For each guess of the same kind.
_PRIOR_WEIGHT = 3.0


class StepCost:
    def __init__(self) -> None:
        self.break_even = _FIRST_BREAK_EVEN
        """The chance of being right above which a guess pays: its cost, over that of an unguessed token."""
        # One fit for each doubling of the batch: a further token is nearly free in a small one, and not in a full one.
        self._fits: defaultdict[int, _Fit] = defaultdict(_Fit)

    def record(self, *, rows: int, tokens: int, draws: int, seconds: float) -> None:
        fit = self._fits[(rows - 1).bit_length()]
        fit.add(rows, tokens, draws, seconds)
        self.break_even = fit.break_even if rows <= _MOST_ROWS else 1.0


class _Fit:
    """Least squares for a step's time: a fixed part, its rows, its further tokens and its further logits."""

    def __init__(self) -> None:
        self.break_even = _FIRST_BREAK_EVEN
        self._gram = np.zeros((4, 4))
        self._moments = np.zeros(4)
        self._steps = 0

    def add(self, rows: int, tokens: int, draws: int, seconds: float) -> None:
        # Errors count in proportion to the step's time, so a long prefill or a hiccup does not outweigh the rest.
        features = np.array([1, rows, tokens - rows, max(0, draws - rows)]) / max(seconds, 1e-6)
        self._gram = _COST_MEMORY * self._gram + features[:, None] * features
        self._moments = _COST_MEMORY * self._moments + features
        self._steps += 1
        if self._steps % _REFIT_STEPS == 0:
            self._solve(rows)

    def _solve(self, rows: int) -> None:
        # As if there had been one more step, with a free guess in each row. That keeps noise from being read into a
        # handful of guesses, and has them tried again once the evidence against them has faded.
        weight = self._gram[0, 0] * (1 - _COST_MEMORY) / (1 - _COST_MEMORY**self._steps)
        prior = np.diag([1e-3, 1e-3, rows**2, rows**2]) * weight
        fixed, row, token, draw = np.linalg.solve(self._gram + prior, self._moments).tolist()
        if (unguessed := fixed / rows + row) > 0:
            guessed = _MARGIN * max(_HOST_S_PER_GUESS, token + max(0, draw))
            self.break_even = max(_LOWEST_BREAK_EVEN, guessed / unguessed)


class Acceptance:
    """How often each kind of guess was right. A request's own record starts from that of all requests."""

    def __init__(self, prior: "Acceptance | None" = None) -> None:
        self._prior = prior
        self._records: dict[int, tuple[float, float]] = {}

    def chance(self, kind: int) -> float:
        right, tried = self._records.get(kind, (0.0, 0.0))
        expected = self._prior.chance(kind) if self._prior else 0.5
        return (right + _PRIOR_WEIGHT * expected) / (tried + _PRIOR_WEIGHT)

    def record(self, kind: int, was_right: bool) -> None:
        right, tried = self._records.get(kind, (0.0, 0.0))
        self._records[kind] = _ACCEPTANCE_MEMORY * right + was_right, _ACCEPTANCE_MEMORY * tried + 1
        if self._prior:
            self._prior.record(kind, was_right)


def pays(chance: float, tokens_at_stake: int, break_even: float) -> bool:
    """A right guess saves a step. A wrong one wastes itself and the forced tokens that were fed after it."""
    return chance * (1 - break_even) > (1 - chance) * break_even * tokens_at_stake
