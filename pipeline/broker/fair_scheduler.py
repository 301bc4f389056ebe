"""Chooses the partition to pull from: the lowest priority class first, and tenants round-robin within a class."""

from collections.abc import Mapping
from itertools import islice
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

    def next(self, held: Mapping[Partition, int]) -> Partition:
        """In the most urgent class, the first of the partitions from which the worker holds the fewest messages."""
        queue = self._classes[min(self._classes)]
        return min(islice(queue, len(held) + 1), key=lambda partition: held.get(partition, 0))

    def take(self, room: int, partition: Partition | None = None) -> tuple[Partition, int]:
        """Remove a partition, by default the next, and return it with its share of `room`. Add it if it holds more."""
        partition = partition or self.next({})
        queue = self._classes[partition.priority_class]
        share = max(1, room // len(queue))
        del queue[partition]
        if not queue:
            del self._classes[partition.priority_class]
        return partition, share
