"""The engine's settings. Importing them loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    max_num_seqs: int = 64
    prefix_caching: bool = True
    drafts: bool = True
    jump_forward: bool = True
    mask_budget_s: float = 5.0
    """A request's initial and largest budget of processor time for its grammar. A request that uses it up fails."""
    mask_token_s: float = 0.05
    """What each output token adds to that budget."""
    mask_patience_s: float = 0.005
    """How long a step waits for one request's grammar before it goes on without that request."""
    mask_threads: int = 16
    """When this many mask threads are stuck in the grammars of ended requests, `step` raises `MaskThreadsWedged`."""
