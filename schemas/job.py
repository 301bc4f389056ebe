"""An admitted request: all that the later stages need, with every default filled in."""

import hashlib

from .base import Record, Value
from .grammar import Constraint, Grammar
from .turn import Turn


class Repetition(Value):
    max_pattern_size: int
    min_pattern_size: int
    min_count: int


class Sampling(Value):
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    seed: int = 0
    """Unsigned, 64 bits. Noise derives from it and the position alone, so any worker draws the same token."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    """None reports nothing; 0 reports the sampled token alone."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    close_on_length: bool = False
    repetition: Repetition | None = None
    field_confidence: bool = False


# Fields that change an answer, and that release 1 lacks. It must refuse a job that sets one.
_NEWER_FIELDS = (
    *("include_reasoning", "include_stop_str_in_output", "skip_special_tokens"),
    *("close_on_length", "repetition", "field_confidence"),
)


class Job(Record):
    prompt: tuple[int, ...]
    sampling: Sampling
    turn: Turn = Turn()
    constraint: Constraint | None = None
    """What to compile: the answer's constraint, or a structural tag that joins it with the tools."""
    grammar: Grammar | None = None
    """Set by compile."""
    cache_scope: str = ""
    """Jobs share cached prefixes only within one scope."""

    def fingerprint(self, of_deployment: str) -> str:
        """The deployment's, mixed with the names of the newer fields that this job sets."""
        used = [name for name in _NEWER_FIELDS if getattr(self.sampling, name) != Sampling.model_fields[name].default]
        return hashlib.sha256(" ".join([of_deployment, *used]).encode()).hexdigest()[:16] if used else of_deployment
