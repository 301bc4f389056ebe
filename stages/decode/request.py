"""What the engine keeps for one request, and what it reports about it."""

from dataclasses import dataclass, field
from typing import Literal

from ...schemas.errors import Failure
from ...schemas.events import ReasoningEnd
from ...schemas.job import Job
from ...schemas.tokens import TokenLogprobs
from ..grammar.bitmask import TokenIds
from ..grammar.matcher import Bitmask
from .guidance.guide import Guide
from .sampling.penalties import History, has_penalties
from .sampling.sampler import Draw
from .scheduling.scheduler import Sequence
from .speculation.ngram import NgramProposer
from .speculation.policy import Acceptance


@dataclass(slots=True)
class Update:
    """What happened to a request in one step. After `finish` or `failure` the engine has forgotten the key."""

    key: str
    tokens: list[int] = field(default_factory=list)
    """The end token is included."""
    logprobs: list[TokenLogprobs] | None = None
    transitions: list[ReasoningEnd] = field(default_factory=list)
    cached_tokens: int = 0
    """Of the prompt. It is final once a token has been sampled; forced text can come before that."""
    finish: Literal["stop", "length"] | None = None
    failure: Failure | None = None


@dataclass(slots=True)
class Slot:
    """One position of the output, as far as it is known before the model has run."""

    mask: Bitmask | None = None
    legal: TokenIds | None = None
    """The mask's tokens, where they are few."""
    token: int | None = None
    """Forced or guessed. The slots after this one hold only if it turns out right."""
    forced: bool = False
    kind: int = 0
    """Of the guess."""
    mask_due: bool = False
    """The mask is still to be filled, while the model runs."""


Plan = list[Slot]


class EngineRequest(Sequence):
    def __init__(self, key: str, job: Job, guide: Guide, drafter: NgramProposer | None, acceptance: Acceptance) -> None:
        super().__init__(list(job.prompt), job.cache_scope)
        self.key = key
        self.sampling = job.sampling
        self.scored = job.sampling.top_logprobs is not None
        self.guide = guide
        self.drafter = drafter
        self.acceptance = acceptance
        self.history = History(job.sampling, self.tokens, len(job.prompt)) if has_penalties(job.sampling) else None
        self.plan: Plan = []
        self.mask_credit_s = 0.0
        self.slowness = 0
        self.ended = False

    def needs_logits(self, slot: Slot) -> bool:
        return self.scored or not slot.forced

    def follow(self, plan: Plan) -> None:
        # Forced tokens at the end of a plan are not fed: no logits depend on them yet, and the request may end there.
        last = len(plan) - 1
        while not self.needs_logits(plan[last]):
            last -= 1
        self.plan = plan
        self.ahead = [slot.token for slot in plan[:last] if slot.token is not None] if last else []

    def draws(self, outputs: int, first_row: int) -> dict[int, Draw]:
        """What to sample, by slot, when the model has given hidden states for the first `outputs` slots."""
        position, ahead = len(self.tokens) - self.prompt_length, self.ahead or []
        return {
            at: Draw(first_row + at, self.sampling, position + at, slot.mask, slot.legal, self.history, ahead[:at])
            for at, slot in enumerate(self.plan[:outputs])
            if self.needs_logits(slot)
        }
