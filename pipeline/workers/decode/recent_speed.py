"""A decode worker's speed over the last few seconds, for its status."""

import statistics
from collections import Counter, deque

_WINDOW_S = 3
_MAX_FIRST_TOKENS = 256


class RecentSpeed:
    def __init__(self) -> None:
        self._tokens_by_second: Counter[int] = Counter()
        self._first_tokens: deque[tuple[float, float]] = deque(maxlen=_MAX_FIRST_TOKENS)

    def add_tokens(self, count: int, now: float) -> None:
        self._tokens_by_second[int(now)] += count
        if len(self._tokens_by_second) > _WINDOW_S + 1:
            del self._tokens_by_second[min(self._tokens_by_second)]

    def add_first_token(self, waited_s: float, now: float) -> None:
        self._first_tokens.append((now, waited_s))

    def tokens_per_s(self, now: float) -> float:
        recent = sum(self._tokens_by_second[second] for second in range(int(now) - _WINDOW_S, int(now)))
        return round(recent / _WINDOW_S, 1)

    def first_token_ms(self, now: float) -> float | None:
        waits = [waited_s for at, waited_s in self._first_tokens if now - at < _WINDOW_S]
        return round(1000 * statistics.median(waits), 1) if waits else None
