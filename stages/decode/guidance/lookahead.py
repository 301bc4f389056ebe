"""Computes a request's lookahead: the forced token or draft token, and the mask, at each coming position.

The guide is left unchanged. Forced tokens depend only on the tokens so far. Draft tokens and the length of a
lookahead also depend on timing, but never change the output.
"""

import time
from contextlib import ExitStack

import numpy as np

from ....parsers.vocabulary import Vocabulary
from ....schemas.errors import RequestError
from ...grammar.backends import bitmask_of
from ...grammar.bitmask import allows, legal_tokens
from ..options import EngineOptions
from ..request import UNCONSTRAINED, EngineRequest, LookaheadSlot, Slots
from ..sampling.sampler import padding_tokens
from ..speculation.policy import DraftKind, StepCost, worth_feeding
from .jump_forward import CONTEXT_TOKENS, Retokenizer

_MAX_SLOTS = 48
_MAX_DRAFT_TOKENS = 12
_FEW_TOKENS = 256


class Lookahead:
    def __init__(self, vocabulary: Vocabulary, cost: StepCost, options: EngineOptions) -> None:
        self._cost = cost
        self._jump_forward = options.jump_forward
        self._time_limit_s = options.mask_patience_s / 2
        self._retokenizer = Retokenizer(vocabulary)
        self._size = len(vocabulary)
        self._lengths = np.array([len(piece) for piece in vocabulary.pieces])
        self._real_tokens = bitmask_of(set(range(self._size)) - set(padding_tokens(vocabulary)), self._size)

    def compute_without_matcher(self, request: EngineRequest) -> Slots:
        """Safe on the step thread. Returns no slots if the lookahead needs the matcher, which may be slow."""
        if not request.guide.masked and not (request.proposer and self._cost.break_even < 1):
            return UNCONSTRAINED
        return self.compute(request, use_matcher=False)

    def compute(self, request: EngineRequest, *, use_matcher: bool = True) -> Slots:
        guide, break_even = request.guide, self._cost.break_even
        deadline = time.monotonic() + self._time_limit_s
        slots: Slots = []
        tokens: list[int] = []
        chance, drafts, draft_end = 1.0, 0, 0  # `slots[:draft_end]` ends with the last draft token.
        with ExitStack() as undo:
            while use_matcher or not guide.may_be_slow:
                try:
                    slot = self._next_slot(request, tokens)
                except RequestError:
                    if drafts:
                        return slots[:draft_end]  # Only a draft leads to this dead end, and the model may reject it.
                    raise
                slots.append(slot)
                if slot.token is None or len(slots) == _MAX_SLOTS:
                    return slots
                if not slot.forced:
                    chance *= request.acceptance.chance(slot.draft_kind)
                    drafts, draft_end = drafts + 1, len(slots)
                at_stake = len(slots) - draft_end + 1
                if drafts and (drafts > _MAX_DRAFT_TOKENS or not worth_feeding(chance, at_stake, break_even)):
                    return slots[:draft_end]
                if time.monotonic() > deadline:
                    return slots
                if not tokens:
                    undo.enter_context(guide.tentative())
                guide.advance(slot.token)
                tokens.append(slot.token)
                if guide.finish:
                    return slots
        return []

    def fill_deferred_mask(self, request: EngineRequest) -> Slots:
        self._fill_mask(request, request.slots[0])
        return request.slots

    def _next_slot(self, request: EngineRequest, tokens: list[int]) -> LookaheadSlot:
        """`tokens` are those of the slots so far, and the guide has advanced over them."""
        guide, slot = request.guide, LookaheadSlot()
        forced_text = guide.forced_bytes() if self._jump_forward and guide.masked else b""
        if forced_text:
            before = (request.tokens[-CONTEXT_TOKENS:] + tokens)[-CONTEXT_TOKENS:]
            slot.token = self._retokenizer.next_token(before, forced_text)
        elif request.proposer and self._cost.break_even < 1 and (draft := request.proposer.propose(tokens)):
            slot.token, slot.draft_kind = draft
        if not guide.masked:
            return slot
        if not (tokens or forced_text or request.slowness or self._is_promising(request, slot)):
            slot.mask_deferred = True  # The row's tokens do not depend on this mask, so the forward pass need not wait.
            return slot
        self._fill_mask(request, slot)
        if self._jump_forward and slot.legal is not None and len(slot.legal) == 1:
            slot.token, slot.forced = int(slot.legal[0]), True
        elif forced_text and slot.token is not None:
            # If a legal token runs past the end of the forced text, the model must choose, and ours is only a draft.
            if slot.legal is not None and self._lengths[slot.legal].max() <= len(forced_text):
                slot.forced, slot.legal = True, np.array([slot.token])
                slot.mask = bitmask_of([slot.token], self._size) if request.wants_logprobs else None
            elif request.proposer:
                slot.draft_kind = DraftKind(jump_forward_token=slot.token)
            else:
                slot.token = None
        return slot

    def _fill_mask(self, request: EngineRequest, slot: LookaheadSlot) -> None:
        mask = np.empty_like(self._real_tokens)
        request.guide.fill_mask(mask)
        mask &= self._real_tokens
        slot.mask, slot.legal, slot.mask_deferred = mask, legal_tokens(mask, _FEW_TOKENS), False
        if slot.token is not None and not allows(mask, slot.token):
            slot.token = None

    def _is_promising(self, request: EngineRequest, slot: LookaheadSlot) -> bool:
        chance = request.acceptance.chance
        return slot.token is not None and worth_feeding(chance(slot.draft_kind), 1, self._cost.break_even)
