"""Whose turn it is: a lower band always first, and tenants in turn within a band."""

from typing import NamedTuple


class Lane(NamedTuple):
    """One tenant's line for one stage, in one band."""

    band: int
    subject: str


class FairScheduler:
    """The lanes that may have work waiting."""

    def __init__(self) -> None:
        self._bands: dict[int, dict[Lane, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._bands)

    def add(self, lane: Lane) -> None:
        """A lane that is already in line keeps its place."""
        self._bands.setdefault(lane.band, {}).setdefault(lane)

    def take(self, room: int) -> tuple[Lane, int]:
        """Remove the next lane, and say how much of the room is its share. Add it again if it may have more."""
        band = min(self._bands)
        line = self._bands[band]
        lane, share = next(iter(line)), max(1, room // len(line))
        del line[lane]
        if not line:
            del self._bands[band]
        return lane, share
