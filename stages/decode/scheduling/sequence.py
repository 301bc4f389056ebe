"""The scheduler's part of a request."""

from .pages import PrefixId
from .priority import DEFAULT_GROUP, Group
from .status import WAITING_BLOCKED


class Sequence:
    """The engine appends to `tokens`; only the scheduler writes the rest."""

    def __init__(self, prompt: list[int], scope: str, group: Group = DEFAULT_GROUP) -> None:
        self.status = WAITING_BLOCKED
        self.group = group
        self.tokens = prompt
        self.prompt_length = len(prompt)
        self.scope = scope
        self.lookahead_tokens: list[int] = []  # Draft and forced tokens, fed after `tokens` if the step has room.
        self.pages: list[int] = []  # Only appended to, which `TableTracker` relies on. Preemption makes a new list.
        self.computed = 0  # Positions with keys and values. Never the last token, which is fed for its logits.
        self.prefixes: list[PrefixId] = [scope]
        """Entry `n` identifies the tokens of the first `n` pages, for as many pages as the prefix cache knows."""
        self.cached_tokens = 0
        self.was_preempted = False

    @property
    def registered_pages(self) -> int:
        return len(self.prefixes) - 1
