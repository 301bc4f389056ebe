"""What the engine keeps for one request, and what it reports about it."""

from dataclasses import dataclass, field
from typing import Literal

from ...schemas.errors import Failure
from ...schemas.events import ReasoningEnd
from ...schemas.job import Job
from ...schemas.tokens import Closing, TokenLogprobs
from ..grammar.bitmask import TokenIds
from ..grammar.matcher import Bitmask
from .finishing.finisher import Finisher
from .guidance.guide import Guide
from .sampling.penalties import PenaltyState, has_penalties
from .sampling.sampler import Draw
from .scheduling.priority import Group
from .scheduling.sequence import Sequence
from .speculation.ngram import NgramProposer
from .speculation.policy import Acceptance, DraftKind

_NO_DRAFT_KIND = DraftKind()


@dataclass(slots=True)
class Update:
    """What happened to a request in one step. After `finish` or `failure` the engine has forgotten the key."""

    key: str
    tokens: list[int] = field(default_factory=list)  # The end token is included.
    logprobs: list[TokenLogprobs] | None = None
    transitions: list[ReasoningEnd] = field(default_factory=list)
    cached_tokens: int = 0
    """Prompt tokens found in the prefix cache. Final from the first sampled token; forced text can come earlier."""
    finish: Literal["stop", "length"] | None = None
    failure: Failure | None = None
    chances: list[float] = field(default_factory=list)  # Only with `field_confidence`.
    closings: list[Closing] = field(default_factory=list)


@dataclass(slots=True)
class LookaheadSlot:
    """What is known about one coming position of the output before the model has run."""

    mask: Bitmask | None = None
    legal: TokenIds | None = None  # The tokens that the mask allows, if they are few.
    token: int | None = None  # A forced or a draft token. Later slots are valid only if the output takes it.
    forced: bool = False
    draft_kind: DraftKind = _NO_DRAFT_KIND
    mask_deferred: bool = False  # The mask is to be filled during the forward pass.


Slots = list[LookaheadSlot]
UNCONSTRAINED = [LookaheadSlot()]
"""The lookahead of every request that has no mask, and looks for no draft token."""


class EngineRequest(Sequence):
    def __init__(
        self, key: str, job: Job, group: Group, guide: Guide, acceptance: Acceptance, grammar_budget_s: float
    ) -> None:
        super().__init__(list(job.prompt), job.cache_scope, group)
        self.key = key
        self.sampling = sampling = job.sampling
        self.wants_logprobs = sampling.top_logprobs is not None
        self.reports_tokens_alone = not (self.wants_logprobs or sampling.field_confidence)
        self.guide = guide
        self.finisher: Finisher | None = None
        self.proposer: NgramProposer | None = None
        self.acceptance = acceptance
        self.penalty_state = PenaltyState(sampling, self.tokens, len(job.prompt)) if has_penalties(sampling) else None
        self.slots: Slots = []
        self.grammar_budget_s = grammar_budget_s
        self.slowness = 0  # How slow its grammar has lately been, as scored by `MaskExecutor`.

    def may_replace_token(self) -> bool:
        """Whether the token that is sampled may not be the one that is taken, so that no step may run ahead on it."""
        return self.sampling.close_on_length

    def needs_logits(self, slot: LookaheadSlot) -> bool:
        return self.wants_logprobs or not slot.forced

    def tokens_to_feed(self) -> list[int]:
        """The tokens before the last slot that needs logits. No logits depend on the rest, so they are not fed."""
        last = len(self.slots) - 1
        while not self.needs_logits(self.slots[last]):
            last -= 1
        return [slot.token for slot in self.slots[:last] if slot.token is not None] if last else []

    def draws(self, outputs: int, first_row: int) -> dict[int, Draw]:
        """What to sample, by the slot's index, given hidden states for the first `outputs` slots."""
        if self.slots is UNCONSTRAINED:
            position = len(self.tokens) - self.prompt_length
            return {0: Draw(first_row, self.sampling, position, None, None, self.penalty_state)}
        position, fed = len(self.tokens) - self.prompt_length, self.lookahead_tokens
        return {
            at: Draw(first_row + at, self.sampling, position + at, slot.mask, slot.legal, self.penalty_state, fed[:at])
            for at, slot in enumerate(self.slots[:outputs])
            if self.needs_logits(slot)
        }
