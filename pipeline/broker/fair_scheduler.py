"""Chooses the partition to pull from: the lowest priority class first, and tenants round-robin within a class."""

from typing import NamedTuple


class Partition(NamedTuple):
    """One tenant's queue for one stage and priority class."""

    priority_class: int
    subject: str


class FairScheduler:
    """Holds the partitions that may have work waiting."""

    def __init__(self) -> None:
        self._classes: dict[int, dict[Partition, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._classes)

    def add(self, partition: Partition) -> None:
        """A partition that is already scheduled keeps its position."""
        self._classes.setdefault(partition.priority_class, {}).setdefault(partition)

    def take(self, room: int) -> tuple[Partition, int]:
        """Remove the next partition, and return it with its share of `room`. Add it again if it may hold more."""
        priority_class = min(self._classes)
        queue = self._classes[priority_class]
        partition, share = next(iter(queue)), max(1, room // len(queue))
        del queue[partition]
        if not queue:
            del self._classes[priority_class]
        return partition, share
