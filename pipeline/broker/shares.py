"""How `--storage-size` is divided among the streams, today and in release 1. No I/O."""

from collections.abc import Mapping

from ...schemas.subjects import StreamKind

# Results have the largest share, because nothing but their age removes them.
_SHARES: dict[StreamKind, float] = {
    "requests": 0.07,
    "cancels": 0.005,
    "work": 0.025,
    "jobs": 0.12,
    "timers": 0.025,
    "tokens": 0.07,
    "out": 0.14,
    "parts": 0.015,
    "deployment": 0,
    "objects": 0.09,
    "results": 0.44,
}
_RELEASE_1_SHARES: dict[StreamKind, float] = {
    **_SHARES,
    "requests": 0.125,
    "cancels": 0.01,
    "jobs": 0.2,
    "tokens": 0.25,
    "out": 0.25,
    "objects": 0,
    "results": 0.1,
}
_MIN_STREAM_BYTES = 64 * 1024
# The total is worked back from one rounded limit, so the others can be off by this much.
_ROUNDING_BYTES = 64


def limits_for(total_bytes: float) -> dict[StreamKind, int]:
    return _divide(total_bytes, _SHARES)


def release_1_limits_for(total_bytes: float) -> dict[StreamKind, int]:
    return _divide(total_bytes, _RELEASE_1_SHARES)


def total_beside(work_limit: int) -> float:
    """The size of all streams, from the one share that is the same as in release 1."""
    return work_limit / _SHARES["work"]


def pending_migration(limits: Mapping[StreamKind, int]) -> dict[StreamKind, int]:
    """Today's limits for the streams that have release 1's, or nothing if an operator has set any limit by hand.

    The streams that grow come last, so that the broker has got back the room that they take.
    """
    total_bytes = total_beside(limits["work"])
    new, old = limits_for(total_bytes), release_1_limits_for(total_bytes)
    pending = {kind: limit for kind, limit in new.items() if abs(limits.get(kind, limit) - limit) > _ROUNDING_BYTES}
    return pending if all(abs(limits[kind] - old[kind]) <= _ROUNDING_BYTES for kind in pending) else {}


def fits(used_bytes: int, limit: int) -> bool:
    """Whether a limit can safely be lowered to this. The broker would delete the oldest messages above it."""
    return used_bytes <= 0.75 * limit


def _divide(total_bytes: float, shares: Mapping[StreamKind, float]) -> dict[StreamKind, int]:
    return {kind: max(int(total_bytes * share), _MIN_STREAM_BYTES) for kind, share in shares.items()}
