"""The masks that follow from a format alone. They are worked out once and shared by every request."""

from functools import lru_cache
from typing import NamedTuple

from ....parsers.phases import ANCHORED, MAX_GAP_BYTES, THINKING, Phase, PhaseTable, Rules
from ....parsers.scanner import BLANKS
from ...grammar.backends import bitmask_of
from ...grammar.matcher import Bitmask


class MarkerMasks(NamedTuple):
    continuing: Bitmask
    """The tokens that go on with a gap or a marker."""
    whole: Bitmask
    """All tokens but those that end a marker and begin the answer, of which a grammar could check only a part."""


@lru_cache(maxsize=64)
def mask_without(tokens: frozenset[int], size: int) -> Bitmask:
    return ~bitmask_of([*tokens, *range(size, -(-size // 32) * 32)], size)


def marker_masks(table: PhaseTable, rules: Rules, held: str) -> MarkerMasks:
    if rules.phase in ANCHORED:
        held = held.lstrip(BLANKS).rjust(len(held))  # Of a gap only the length matters.
    return _marker_masks(table, rules, held)


@lru_cache(maxsize=512)
def _marker_masks(table: PhaseTable, rules: Rules, held: str) -> MarkerMasks:
    continuing, straddling = [], []
    for token, symbols in table.near_markers:
        found = rules.read(held + symbols)
        if found is None:
            continue
        before, marker, rest = found
        if marker and _begins_answer(table, rules.edges[marker].target, rest):
            straddling.append(token)
        elif not before:
            continuing.append(token)
    size = len(table.alphabet.vocabulary)
    return MarkerMasks(bitmask_of(continuing, size), mask_without(frozenset(), size) & ~bitmask_of(straddling, size))


def _begins_answer(table: PhaseTable, phase: Phase, rest: str) -> bool:
    if not rest:
        return False
    if phase not in THINKING:
        return phase is Phase.ANSWER or len(rest) > MAX_GAP_BYTES or bool(rest.strip(BLANKS))
    rules = table.rules[phase]
    _, marker, rest = rules.scanner.split(rest)
    return marker is not None and _begins_answer(table, rules.edges[marker].target, rest)
