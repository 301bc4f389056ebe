"""How much text a grammar can force at a stretch.

Both backends work out the whole of a forced text in one call that cannot be stopped, llguidance with the interpreter
lock held. Thirty rules that each name the next one twice force a gigabyte.
"""

import heapq
from itertools import count

from .terms import Both, Chars, Not, Repeat, Seq, Term, Text, children, reachable

MAX_FORCED_CHARS = 4096


def may_force_long_text(root: Term) -> bool:
    """Whether the shortest text of some part is long. No forced stretch within a part is longer than that."""
    terms = reachable(root)
    users: dict[Term, list[Term]] = {term: [] for term in terms}
    waiting: dict[Term, int] = {}
    for term in terms:
        needed = set() if _needs_no_child(term) else set(children(term))
        for child in needed:
            users[child].append(term)
        waiting[term] = len(needed) if isinstance(term, Seq | Both) else min(1, len(needed))
    # Parts are settled from the shortest up, so the first option of a choice to be settled is its shortest.
    shortest: dict[Term, int] = {}
    order = count()
    ready = [(_shortest(term, shortest), next(order), term) for term in terms if not waiting[term]]
    heapq.heapify(ready)
    while ready:
        length, _, term = heapq.heappop(ready)
        if length > MAX_FORCED_CHARS:
            return True
        shortest[term] = length
        for user in users[term]:
            waiting[user] -= 1
            if waiting[user] == 0:
                heapq.heappush(ready, (_shortest(user, shortest), next(order), user))
    return False


def _needs_no_child(term: Term) -> bool:
    return isinstance(term, Not) or (isinstance(term, Repeat) and term.low == 0)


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
