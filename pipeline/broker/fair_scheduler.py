"""Chooses the partition to pull from: the lowest priority class first, and tenants round-robin within a class."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ...schemas.subjects import last_token_of
from ...schemas.work import dominant_tenant


class Partition(NamedTuple):
    """A queue of one tenant, for one stage and priority class. In decode, a tenant can have several."""

    priority_class: int
    subject: str

    @property
    def tenant(self) -> str:
        return last_token_of(self.subject.removesuffix(".>"))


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
        """In the most urgent class, the first partition of the tenants that have the fewest messages held."""
        if len(self._classes) > 1 and (shut_out := self._shut_out(held)):
            return shut_out
        priority_class = min(self._classes)
        queue, tenants = self._classes[priority_class], Counter[str]()
        for partition, count in held.items():
            tenants[partition.tenant] += count if partition.priority_class == priority_class else 0
        unserved = next((partition for partition in queue if not tenants[partition.tenant]), None)
        return unserved or min(queue, key=lambda partition: tenants[partition.tenant])

    def _shut_out(self, held: Mapping[Partition, int]) -> Partition | None:
        """While one tenant is dominant, the most urgent partition of a tenant that has nothing on the worker."""
        tenants: Counter[str] = Counter()
        for partition, count in held.items():
            tenants[partition.tenant] += count
        if dominant_tenant(tenants) is None:
            return None
        waiting = (partition for _, queue in sorted(self._classes.items()) for partition in queue)
        return next((partition for partition in waiting if not tenants[partition.tenant]), None)

    def take(self, room: int, partition: Partition | None = None) -> tuple[Partition, int]:
        """Remove a partition, by default the next, and return it with its share of `room`. Add it if it holds more."""
        partition = partition or self.next({})
        queue = self._classes[partition.priority_class]
        share = max(1, room // len(queue))
        del queue[partition]
        if not queue:
            del self._classes[partition.priority_class]
        return partition, share
