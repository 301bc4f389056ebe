"""Says how long a stream takes to fill, from its recent growth. No I/O."""

from collections import deque

REFUSALS_BEGIN_AT = 0.8
"""The share of a stream at which a tenant that holds all of it is refused."""

_WINDOW_S = 600.0
_SAMPLE_INTERVAL_S = 5.0


class Forecast:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def update(self, now: float, used: int, limit: int, max_age_s: float) -> float | None:
        """Note the stream's size. Returns the seconds until refusals begin, or None if it is not growing to that."""
        samples = self._samples
        if not samples or now - samples[-1][0] >= _SAMPLE_INTERVAL_S:
            samples.append((now, used))
        while len(samples) > 1 and now - samples[1][0] >= _WINDOW_S:
            samples.popleft()
        (then, used_then), left = samples[0], REFUSALS_BEGIN_AT * limit - used
        if limit > 0 and left <= 0:
            return 0.0
        if limit <= 0 or used <= used_then or now <= then:
            return None
        seconds = left * (now - then) / (used - used_then)
        # By the age limit, the stream loses as much as it gains.
        return round(seconds, 1) if seconds < max_age_s else None
