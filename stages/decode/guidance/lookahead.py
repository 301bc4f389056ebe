"""Looks ahead of a request's tokens: what is forced, what is worth guessing, and the mask at each position.

Planning leaves the guide as it found it. What is forced depends on the tokens alone. What is guessed, and how far a
plan reaches, also depend on timing, and never change the output.
"""

import time
from contextlib import ExitStack

import numpy as np

from ....parsers.vocabulary import Vocabulary
from ....schemas.errors import RequestError
from ...grammar.backends import bitmask_of
from ...grammar.bitmask import allows, legal_tokens
from ..request import EngineRequest, Plan, Slot
from ..sampling.sampler import padding_tokens
from ..speculation.policy import StepCost, pays
from .jump_forward import CONTEXT_TOKENS, Retokenizer

_MOST_SLOTS = 48
_MOST_GUESSES = 12
_FEW_TOKENS = 256
_OPEN: Plan = [Slot()]


class Lookahead:
    def __init__(self, vocabulary: Vocabulary, cost: StepCost, *, jump_forward: bool, time_limit_s: float) -> None:
        self._cost = cost
        self._jump_forward = jump_forward
        self._time_limit_s = time_limit_s
        self._speller = Retokenizer(vocabulary)
        self._size = len(vocabulary)
        self._lengths = np.array([len(piece) for piece in vocabulary.pieces])
        self._real_tokens = bitmask_of(set(range(self._size)) - set(padding_tokens(vocabulary)), self._size)

    def plan_quickly(self, generation: EngineRequest) -> Plan | None:
        """For the step thread. None where the plan would need the grammar."""
        if not generation.guide.masked and not self._drafting(generation):
            return _OPEN
        return self._walk(generation, may_block=False) or None

    def plan(self, generation: EngineRequest) -> Plan:
        return self._walk(generation, may_block=True)

    def fill_due_mask(self, generation: EngineRequest) -> Plan:
        self._fill(generation, generation.plan[0])
        return generation.plan

    def _walk(self, generation: EngineRequest, *, may_block: bool) -> Plan:
        guide, break_even = generation.guide, self._cost.break_even
        deadline = time.monotonic() + self._time_limit_s
        plan: Plan = []
        ahead: list[int] = []
        chance, guesses, sure_length = 1.0, 0, 0  # `sure_length` slots stand however the last guess turns out.
        with ExitStack() as trial:
            while may_block or not guide.may_be_slow:
                try:
                    slot = self._look(generation, ahead)
                except RequestError:
                    if guesses:
                        return plan[:sure_length]  # A dead end that the model may never go down.
                    raise
                plan.append(slot)
                if slot.token is None or len(plan) == _MOST_SLOTS:
                    return plan
                if not slot.forced:
                    chance *= generation.acceptance.chance(slot.kind)
                    guesses, sure_length = guesses + 1, len(plan)
                if guesses and (guesses > _MOST_GUESSES or not pays(chance, len(plan) - sure_length + 1, break_even)):
                    return plan[:sure_length]
                if time.monotonic() > deadline:
                    return plan
                if not ahead:
                    trial.enter_context(guide.tentative())
                guide.advance(slot.token)
                ahead.append(slot.token)
                if guide.finish:
                    return plan
        return []

    def _look(self, generation: EngineRequest, ahead: list[int]) -> Slot:
        guide, slot = generation.guide, Slot()
        forced_text = guide.forced_bytes() if self._jump_forward and guide.masked else b""
        if forced_text:
            before = (generation.tokens[-CONTEXT_TOKENS:] + ahead)[-CONTEXT_TOKENS:]
            slot.token = self._speller.next_token(before, forced_text)
        elif self._drafting(generation) and generation.drafter and (guess := generation.drafter.guess(ahead)):
            slot.token, slot.kind = guess
        if not guide.masked:
            return slot
        if not (ahead or forced_text or generation.slowness or self._promising(generation, slot)):
            slot.mask_due = True  # No token to feed depends on it.
            return slot
        self._fill(generation, slot)
        if self._jump_forward and slot.legal is not None and len(slot.legal) == 1:
            slot.token, slot.forced = int(slot.legal[0]), True
        elif forced_text and slot.token is not None:
            # A legal token that runs on past the forced text is a real choice, and the model's to make.
            slot.forced = slot.legal is not None and bool(self._lengths[slot.legal].max() <= len(forced_text))
            slot.kind = -1 - slot.token
            if slot.forced:
                slot.legal = np.array([slot.token])
                slot.mask = bitmask_of([slot.token], self._size) if generation.scored else None
            elif not generation.drafter:
                slot.token = None
        return slot

    def _fill(self, generation: EngineRequest, slot: Slot) -> None:
        mask = np.empty_like(self._real_tokens)
        generation.guide.fill_mask(mask)
        mask &= self._real_tokens
        slot.mask, slot.legal, slot.mask_due = mask, legal_tokens(mask, _FEW_TOKENS), False
        if slot.token is not None and not allows(mask, slot.token):
            slot.token = None

    def _drafting(self, generation: EngineRequest) -> bool:
        return generation.drafter is not None and self._cost.break_even < 1

    def _promising(self, generation: EngineRequest, slot: Slot) -> bool:
        return slot.token is not None and pays(generation.acceptance.chance(slot.kind), 1, self._cost.break_even)
