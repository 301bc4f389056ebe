"""The masks that depend only on the output format. They are computed once and shared by every request."""

from functools import lru_cache
from typing import NamedTuple

from ....parsers.phases import ANCHORED, MAX_GAP_BYTES, THINKING, Phase, PhaseTable, Rules
from ....parsers.scanner import BLANKS
from ...grammar.backends import bitmask_of
from ...grammar.matcher import Bitmask


class MarkerMasks(NamedTuple):
    continuing: Bitmask
    """The tokens that continue a marker, or the whitespace before one."""
    not_straddling: Bitmask
    """Every token except those that both end a marker and begin the answer, which the grammar cannot check."""


@lru_cache(maxsize=64)
def mask_without(tokens: frozenset[int], size: int) -> Bitmask:
    return ~bitmask_of([*tokens, *range(size, -(-size // 32) * 32)], size)


def marker_masks(table: PhaseTable, rules: Rules, held: str) -> MarkerMasks:
    if rules.phase in ANCHORED:
        held = held.lstrip(BLANKS).rjust(len(held))  # Only the length of leading whitespace matters to the masks.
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
    if phase is Phase.CLOSED and table.rules[phase].read(rest) == ("", None, rest):
        return False  # This may begin the answer's wrapper, as `><` does in `</think><response>`.
    if phase not in THINKING:
        return phase is Phase.ANSWER or len(rest) > MAX_GAP_BYTES or bool(rest.strip(BLANKS))
    rules = table.rules[phase]
    _, marker, rest = rules.scanner.split(rest)
    return marker is not None and _begins_answer(table, rules.edges[marker].target, rest)
