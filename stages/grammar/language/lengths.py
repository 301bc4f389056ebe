"""Decides whether jump-forward is safe for a grammar, by bounding the text that it can force at once.

Both backends compute a forced text in one call that cannot be interrupted, and llguidance holds the GIL meanwhile.
Thirty rules that each name the next one twice would force a gigabyte.
"""

import heapq
from collections.abc import Iterator, Mapping
from itertools import count

from .terms import Both, Chars, Not, Repeat, Seq, Term, Text, children, reachable

MAX_FORCED_CHARS = 4096


def may_force_long_text(root: Term) -> bool:
    """Whether some part's shortest text is over the limit. A part can never force more than its shortest text."""
    return any(length > MAX_FORCED_CHARS for _, length in shortest_lengths(root))


def shortest_lengths(root: Term, counted_as: Mapping[Term, int] = {}) -> Iterator[tuple[Term, int]]:
    """Each term that has a text, shortest first, with the length of its shortest."""
    terms = reachable(root)
    users: dict[Term, list[Term]] = {term: [] for term in terms}
    waiting: dict[Term, int] = {}
    for term in terms:
        needs_no_child = isinstance(term, Not) or (isinstance(term, Repeat) and term.low == 0)
        needed = set() if needs_no_child else set(children(term))
        for child in needed:
            users[child].append(term)
        waiting[term] = len(needed) if isinstance(term, Seq | Both) else min(1, len(needed))
    # As in Dijkstra's algorithm, terms are settled shortest first, so a choice's first settled option is its shortest.
    shortest: dict[Term, int] = {}
    order = count()
    ready = [
        (counted_as.get(term) or _shortest(term, shortest), next(order), term) for term in terms if not waiting[term]
    ]
    heapq.heapify(ready)
    while ready:
        length, _, term = heapq.heappop(ready)
        yield term, length
        shortest[term] = length
        for user in users[term]:
            waiting[user] -= 1
            if waiting[user] == 0:
                heapq.heappush(ready, (_shortest(user, shortest), next(order), user))


def _shortest(term: Term, settled: dict[Term, int]) -> int:
    lengths = [settled[child] for child in children(term) if child in settled]
    match term:
        case Text():
            return len(term.text)
        case Chars():
            return 1
        case Seq():
            return sum(lengths)
        case Both():
            return max(lengths)
        case Repeat():
            return term.low * sum(lengths)
    return min(lengths, default=0)
