"""Limits the memory that one tenant's jobs take in a worker. A job that would exceed it waits, and is not loaded.

Invariant: a job waits only while its tenant holds one of the same or a more urgent class. So each is loaded in the end,
however large it is, and an urgent one never waits for the others alone.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from ...schemas.work import WorkItem
from ..broker.fair_scheduler import Partition

_LIMIT_BYTES = 128 * 2**20
_PLACES_OF_THE_LIMIT = 64
# By priority class. What a less urgent class may not use is always there for a more urgent one.
_SHARES = (1.25, 1.0, 0.75)
_BYTES_OF_ANY_REQUEST = 64 * 1024


@dataclass(eq=False)
class Reservation:
    tenant: str
    priority_class: int
    size: int
    granted: anyio.Event = field(default_factory=anyio.Event)


@dataclass
class _Tenant:
    held: Counter[int] = field(default_factory=Counter)
    """Bytes, by priority class."""
    waiting: list[Reservation] = field(default_factory=list)


class MemoryBudget:
    def __init__(self, places: int = 0) -> None:
        """A worker that is set to run more requests at once gives each tenant more, in proportion."""
        self._limit = _LIMIT_BYTES * max(places / _PLACES_OF_THE_LIMIT, 1)
        self._tenants: dict[str, _Tenant] = {}

    @contextmanager
    def reserve(self, item: WorkItem) -> Iterator[Reservation]:
        """Load the job only once the reservation is granted."""
        reservation = Reservation(item.ticket.tenant, item.ticket.band, item.job_memory + _BYTES_OF_ANY_REQUEST)
        with self._changing(reservation.tenant) as tenant:
            tenant.waiting.append(reservation)
            tenant.waiting.sort(key=lambda each: each.priority_class)
        try:
            yield reservation
        finally:
            with self._changing(reservation.tenant) as tenant:
                if reservation.granted.is_set():
                    tenant.held[reservation.priority_class] -= reservation.size
                else:
                    tenant.waiting.remove(reservation)

    @contextmanager
    def suspended(self, reservation: Reservation) -> Iterator[None]:
        """Meanwhile a granted job does not count. Afterwards it counts at once, since it is in memory already."""
        with self._changing(reservation.tenant) as tenant:
            tenant.held[reservation.priority_class] -= reservation.size
        try:
            yield
        finally:
            with self._changing(reservation.tenant) as tenant:
                tenant.held[reservation.priority_class] += reservation.size

    def has_room(self, partition: Partition) -> bool:
        """False if more of the partition's work would only wait here, where another worker might start it."""
        tenant = self._tenants.get(partition.tenant)
        return not (tenant and tenant.waiting and tenant.waiting[0].priority_class <= partition.priority_class)

    @contextmanager
    def _changing(self, name: str) -> Iterator[_Tenant]:
        """After the change, grants what fits, and forgets a tenant that has nothing left."""
        tenant = self._tenants.setdefault(name, _Tenant())
        yield tenant
        while tenant.waiting and self._fits(tenant.waiting[0], tenant.held):
            first = tenant.waiting.pop(0)
            tenant.held[first.priority_class] += first.size
            first.granted.set()
        if not tenant.held.total():
            del self._tenants[name]

    def _fits(self, reservation: Reservation, held: Counter[int]) -> bool:
        is_first = not any(held[each] for each in range(reservation.priority_class + 1))
        return is_first or held.total() + reservation.size <= self._limit * _SHARES[reservation.priority_class]
