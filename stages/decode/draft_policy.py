"""Whether a guess is worth feeding, from what steps have cost and how often guesses were right."""

import numpy as np

_COST_MEMORY = 0.995  # For each step.
_REFIT_STEPS = 4
_RIDGE = 0.02
_ACCEPTANCE_MEMORY = 0.98  # For each guess of the same kind.
_PRIOR_WEIGHT = 3.0


class StepCost:
    """Fits a step's time to a fixed part, its rows, its further tokens and its further logits."""

    def __init__(self) -> None:
        self.break_even = 0.5
        """The chance of being right above which a guess pays: its cost, over that of an unguessed token."""
        self._gram = np.zeros((4, 4))
        self._moments = np.zeros(4)
        self._steps = 0

    def record(self, *, rows: int, tokens: int, draws: int, seconds: float) -> None:
        # Errors count in proportion to the step's time, so a long prefill or a hiccup does not outweigh the rest.
        features = np.array([1, rows, tokens - rows, max(0, draws - rows)]) / max(seconds, 1e-6)
        self._gram = _COST_MEMORY * self._gram + features[:, None] * features
        self._moments = _COST_MEMORY * self._moments + features
        self._steps += 1
        if self._steps % _REFIT_STEPS == 0:
            # The ridge takes what has not been seen for a while as free, and so has it tried again.
            ridge = _RIDGE * (self._gram[0, 0] * (1 - _COST_MEMORY)) * np.eye(4)
            fixed, row, token, draw = np.linalg.solve(self._gram + ridge, self._moments).tolist()
            unguessed = fixed / rows + row
            if unguessed > 0:
                self.break_even = max(0.1, (token + max(0, draw)) / unguessed)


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
