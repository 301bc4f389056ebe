"""Which sequences run when not all can: the most urgent priority class first, and equal shares for its tenants.

Any tenant can ask for the most urgent class. So while one is dominant, each of the others gets one place in any class.

Invariant: no displacement is ever reversed. A sequence displaces one of its own class only if that one's tenant has at
least two more running, and it never takes another tenant's only place if its own tenant would then be dominant.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from ....schemas.work import dominant_tenant


class Group(NamedTuple):
    """Sequences of one group never displace each other."""

    priority_class: int
    tenant: str


DEFAULT_GROUP = Group(1, "")


class _Member(Protocol):
    group: Group


M = TypeVar("M", bound=_Member)


def in_turns(sequences: Iterable[M]) -> list[M]:
    """Sort by class, and within a class take one from each tenant in turn. A group keeps its order."""
    seen: Counter[Group] = Counter()

    def place(sequence: M) -> tuple[int, int]:
        seen[sequence.group] += 1
        return sequence.group.priority_class, seen[sequence.group]

    return sorted(sequences, key=place)


def next_to_run(waiting: Iterable[M], running: Mapping[Group, int]) -> M:
    """Of the most urgent class, the first sequence of the tenant that has the fewest running.

    A tenant that a dominant one has shut out comes before that.
    """
    tenants = _by_tenant(running)
    is_dominated = dominant_tenant(tenants) is not None

    def place(each: M) -> tuple[bool, int, int]:
        goes_first = is_dominated and not tenants[each.group.tenant]
        return not goes_first, each.group.priority_class, running.get(each.group, 0)

    return min(waiting, key=place)


def displaceable(running: Collection[M], newcomer: Group) -> list[M]:
    """The running sequences that give way to a newcomer, the first to do so first. `running` is sorted `in_turns`."""
    counts, found = Counter(each.group for each in running), []
    tenants = _by_tenant(counts)
    own, in_the_way = tenants[newcomer.tenant], None if tenants[newcomer.tenant] else dominant_tenant(tenants)
    for each in reversed(list(running)):
        lead, tenant = each.group.priority_class - newcomer.priority_class, each.group.tenant
        if tenant != newcomer.tenant and tenants[tenant] == 1 and own and 2 * (own + 1) > tenants.total():
            continue
        is_owed = tenant == in_the_way and tenants[tenant] > 1
        if is_owed or lead > 0 or (lead == 0 and counts[each.group] > counts[newcomer] + 1):
            counts[each.group] -= 1
            tenants[tenant] -= 1
            found.append(each)
    return found


def beside_dominant(sequences: Iterable[M], running: Iterable[M]) -> list[M]:
    """The sequences that are their tenant's only running one, while another tenant is dominant."""
    tenants = Counter(each.group.tenant for each in running)
    is_dominated = dominant_tenant(tenants) is not None
    return [each for each in sequences if is_dominated and tenants[each.group.tenant] == 1]


def ahead_of(newcomer: Group, held: Mapping[Group, int]) -> int:
    """How many of the held sequences would have a place in the batch before one more of the newcomer's group."""
    share = held.get(newcomer, 0) + 1
    return sum(
        count if group.priority_class < newcomer.priority_class else min(count, share)
        for group, count in held.items()
        if group.priority_class <= newcomer.priority_class
    )


def is_shut_out(tenant: str, held: Mapping[Group, int]) -> bool:
    tenants = _by_tenant(held)
    return not tenants[tenant] and dominant_tenant(tenants) is not None


def _by_tenant(counts: Mapping[Group, int]) -> Counter[str]:
    tenants: Counter[str] = Counter()
    for group, count in counts.items():
        tenants[group.tenant] += count
    return tenants
