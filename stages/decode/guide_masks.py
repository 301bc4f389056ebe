"""The masks that follow from a format alone. They are worked out once and shared by every request."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...parsers.phases import ANCHORED, MAX_GAP_BYTES, THINKING, Phase, PhaseTable, Rules
from ...parsers.scanner import BLANKS
from ..compile.matcher import Bitmask


class MarkerMasks(NamedTuple):
    continuing: Bitmask
    """The tokens that go on with a gap or a marker."""
    whole: Bitmask
    """All tokens but those that end a marker and begin the answer, of which a grammar could check only a part."""


def mask_of(tokens: Iterable[int], size: int) -> Bitmask:
    bits = np.zeros(-(-size // 32) * 32, dtype=np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


@lru_cache(maxsize=64)
def mask_without(tokens: frozenset[int], size: int) -> Bitmask:
    return mask_of(range(size), size) & ~mask_of(tokens, size)


def marker_masks(table: PhaseTable, rules: Rules, held: str) -> MarkerMasks:
    if rules.phase in ANCHORED:
        held = held.lstrip(BLANKS).rjust(len(held))  # Of a gap only the length matters.
    return _marker_masks(table, rules, held)


@lru_cache(maxsize=512)
def _marker_masks(table: PhaseTable, rules: Rules, held: str) -> MarkerMasks:
    continuing, straddling = [], []
    for token, symbols in _candidates(table):
        found = rules.read(held + symbols)
        if found is None:
            continue
        before, marker, rest = found
        if marker and _begins_answer(table, rules.edges[marker].target, rest):
            straddling.append(token)
        elif not before:
            continuing.append(token)
    size = len(table.alphabet.vocabulary)
    return MarkerMasks(mask_of(continuing, size), mask_without(frozenset(), size) & ~mask_of(straddling, size))


def _begins_answer(table: PhaseTable, phase: Phase, rest: str) -> bool:
    if not rest:
        return False
    if phase not in THINKING:
        return phase is Phase.ANSWER or len(rest) > MAX_GAP_BYTES or bool(rest.strip(BLANKS))
    rules = table.rules[phase]
    _, marker, rest = rules.scanner.split(rest)
    return marker is not None and _begins_answer(table, rules.edges[marker].target, rest)


@lru_cache(maxsize=8)
def _candidates(table: PhaseTable) -> list[tuple[int, str]]:
    """The few tokens that can matter: gaps, pieces of a marker, and those that hold a marker's last symbol."""
    markers = {marker for rules in table.rules.values() for marker in rules.edges}
    pieces = {marker[start:end] for marker in markers for end in range(len(marker) + 1) for start in range(end + 1)}
    has_last = re.compile("|".join(re.escape(marker[-1]) for marker in markers) or "(?!)").search
    spelled = ((token, table.alphabet.of_token(token)) for token in range(len(table.alphabet.vocabulary)))
    return [
        (token, symbols)
        for token, symbols in spelled
        if symbols.lstrip(BLANKS) in pieces or symbols in pieces or has_last(symbols)
    ]
