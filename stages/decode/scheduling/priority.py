"""Which sequences run when not all can: the most urgent priority class first, and equal shares for its tenants.

Invariant: a sequence displaces one of its own class only if that one's tenant has at least two more running. So each
displacement makes the shares more equal, and none is ever reversed.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar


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
    """Of the most urgent class, the first sequence of the tenant that has the fewest running."""
    return min(waiting, key=lambda each: (each.group.priority_class, running.get(each.group, 0)))


def displaceable(running: Collection[M], newcomer: Group) -> list[M]:
    """The running sequences that give way to a newcomer, the first to do so first. `running` is sorted `in_turns`."""
    counts, found = Counter(each.group for each in running), []
    for each in reversed(list(running)):
        lead = each.group.priority_class - newcomer.priority_class
        if lead > 0 or (lead == 0 and counts[each.group] > counts[newcomer] + 1):
            counts[each.group] -= 1
            found.append(each)
    return found


def ahead_of(newcomer: Group, held: Mapping[Group, int]) -> int:
    """How many of the held sequences would have a place in the batch before one more of the newcomer's group."""
    share = held.get(newcomer, 0) + 1
    return sum(
        count if group.priority_class < newcomer.priority_class else min(count, share)
        for group, count in held.items()
        if group.priority_class <= newcomer.priority_class
    )
