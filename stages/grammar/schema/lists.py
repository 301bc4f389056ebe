"""Rules for the comma-separated entries of a non-empty object or array. They are unambiguous, so masks stay fast."""

from functools import cache
from typing import NamedTuple

from ..language.terms import EMPTY, NOTHING, Rule, Term, alt, optional, repeat, seq


class Member(NamedTuple):
    term: Term
    required: bool


def property_list(members: list[Member], other: Term, comma: Term, low: int, high: int | None) -> Term:
    """Members keep their order. `other` matches any undeclared property, and `low` and `high` count both kinds."""
    if other is not NOTHING:
        other = Rule(other)
    elif high is not None and high >= len(members):
        high = None
    if high is None and low <= max(1, sum(member.required for member in members)):
        return _uncounted(members, _run(other, comma, 1, None), comma)
    return _counted(members, other, comma, low, high)


def _uncounted(members: list[Member], others: Term, comma: Term) -> Term:
    """After the required members, undeclared properties may come anywhere, so writing one rules out no later member."""
    declared, rest, may_end = NOTHING, others, True
    for member in reversed(members):
        written = seq(member.term, optional(seq(comma, rest)) if may_end else seq(comma, rest))
        rest = declared = Rule(alt(written, NOTHING if member.required else declared))
        may_end = may_end and not member.required
        if may_end and others is not NOTHING:
            rest = Rule(alt(declared, seq(others, optional(seq(comma, declared)))))
    return rest


def _counted(members: list[Member], other: Term, comma: Term, low: int, high: int | None) -> Term:
    last = low if high is None else high  # Beyond it, the count makes no difference.
    # rests[count] matches the rest of the list, once `count` properties have been written.
    rests = [
        _run(other, comma, max(low - count, 1), None if high is None else high - count) for count in range(last + 1)
    ]
    may_end = True
    for member in reversed(members):
        before: list[Term] = []
        for count, skipped in enumerate(rests):
            ending = EMPTY if may_end and count + 1 >= low else NOTHING
            written = seq(member.term, alt(seq(comma, rests[min(count + 1, last)]), ending))
            before.append(Rule(alt(NOTHING if count == high else written, NOTHING if member.required else skipped)))
        rests, may_end = before, may_end and not member.required
    return rests[0]


def _run(entry: Term, comma: Term, low: int, high: int | None) -> Term:
    run = seq(entry, repeat(seq(comma, entry), low - 1, None if high is None else high - 1))
    return run if run is NOTHING else Rule(run)


def distinct_list(items: tuple[Term, ...], low: int, high: int | None, comma: Term) -> Term:
    """A list without repeats. It takes one rule for each subset of the items, so it suits only a few."""

    @cache
    def rest(unused: tuple[Term, ...]) -> Term:
        count = len(items) - len(unused) + 1
        if high is not None and count > high:
            return NOTHING
        ending = EMPTY if count >= low else NOTHING
        after = {item: seq(comma, rest(tuple(each for each in unused if each is not item))) for item in unused}
        return Rule(alt(*(seq(item, alt(more, ending)) for item, more in after.items())))

    return rest(items)
