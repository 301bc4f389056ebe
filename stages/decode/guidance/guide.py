"""Tracks one request's output: which tokens may come next, where reasoning ends, and when the request finishes.

`advance` runs on the step thread, costs the same at any length and never calls the matcher. `fill_mask` and
`forced_bytes` may be slow or raise while `may_be_slow` is true. Only one thread at a time may use a guide.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

import numpy as np

from ....parsers.machine import Transition
from ....parsers.output_format import OutputFormat
from ....parsers.phases import ANCHORED, THINKING, Phase
from ....parsers.reader import TurnReader
from ....schemas.errors import RequestError
from ....schemas.events import ReasoningEnd
from ....schemas.grammar import Grammar
from ....schemas.job import Job
from ...grammar.backends import bitmask_of
from ...grammar.bitmask import allows
from ...grammar.matcher import Bitmask, Matcher
from .masks import marker_masks, mask_without


class Guide:
    def __init__(self, job: Job, output_format: OutputFormat, open_matcher: Callable[[Grammar], Matcher]) -> None:
        self._reader = TurnReader(job, output_format)
        self._sampling = job.sampling
        self._pieces = output_format.vocabulary.pieces
        self._end_tokens = output_format.alphabet.end_tokens
        self._answer = _AnswerGrammar(job.grammar, open_matcher) if job.grammar else None
        self._transitions: list[ReasoningEnd] = []
        self._forced: tuple[int, ...] = ()
        self._finishes_after_forced = False

    @property
    def finish(self) -> Literal["stop", "length"] | None:
        return self._reader.finish

    @property
    def masked(self) -> bool:
        """Whether the next token is restricted."""
        machine = self._reader.machine
        return bool(self._answer or self._forced or machine.forced or machine.generated < self._sampling.min_tokens)

    @property
    def may_be_slow(self) -> bool:
        """Whether `fill_mask` would call the matcher."""
        return self._answer is not None and not self._forced and self._reader.machine.rules.phase not in THINKING

    def force(self, tokens: tuple[int, ...], *, then_finish: bool) -> None:
        """Allow only these tokens next. The grammar is not asked about them."""
        self._forced, self._finishes_after_forced = tokens, then_finish
        if then_finish and not tokens:
            self._reader.finish = self._reader.finish or "length"

    def advance(self, token: int) -> None:
        self._read(token)
        if self._forced:
            self.force(self._forced[1:], then_finish=self._finishes_after_forced)

    def skip(self, token: int) -> bool:
        """The fast path while nothing is `masked`: take a token that changes no state. If False, `advance` over it."""
        return self._reader.skip(token)

    def _read(self, token: int) -> None:
        reader = self._reader
        if reader.skip(token) or reader.finish:
            return
        for part in reader.feed(token):
            if isinstance(part, Transition):
                self._transitions.append(ReasoningEnd(reasoning_tokens=part.reasoning_tokens, cause=part.cause))
        if self._answer and not reader.finish:
            self._answer.tokens += reader.machine.released

    def take_transitions(self) -> list[ReasoningEnd]:
        taken, self._transitions = self._transitions, []
        return taken

    def fill_mask(self, mask: Bitmask) -> None:
        """Overwrite `mask` with the legal next tokens. There is always one."""
        machine, size = self._reader.machine, len(self._pieces)
        too_early = machine.generated < self._sampling.min_tokens
        if forced := machine.forced or self._forced:
            mask[:] = bitmask_of(forced[:1], size)
        elif self._answer is None:
            ends = self._end_tokens.union(self._sampling.stop_token_ids) if too_early else frozenset()
            mask[:] = mask_without(ends, size)
            if not mask.any():
                mask[:] = mask_without(frozenset(), size)
        elif machine.rules.phase in THINKING:
            markers = marker_masks(machine.table, machine.rules, machine.held)
            np.bitwise_and(markers.not_straddling, mask_without(self._end_tokens, size), out=mask)
        else:
            self._fill_answer_mask(self._answer, mask)
            if too_early or self._sampling.ignore_eos:
                # Forbid the end tokens, unless the grammar allows nothing else.
                going_on = mask & mask_without(self._end_tokens, size)
                if going_on.any():
                    mask[:] = going_on

    def forced_bytes(self) -> bytes:
        """The text that must come next. While reasoning is being closed by force, `fill_mask` fixes its tokens too."""
        machine = self._reader.machine
        if machine.forced:
            return b"".join(self._pieces[token] for token in machine.forced)
        if self._forced:
            return b""
        if self._answer is None or self.finish or machine.rules.phase is not Phase.ANSWER or machine.pending:
            return b""
        return self._answer.matcher().forced_bytes()

    @contextmanager
    def tentative(self) -> Iterator[None]:
        """On leaving the block, undo every `advance` made in it. Entering and leaving never call the matcher."""
        reader, transitions, forced = self._reader, self._transitions, self._forced
        length = len(self._answer.tokens) if self._answer else 0
        self._reader, self._transitions = reader.snapshot(), []
        try:
            yield
        finally:
            self._reader, self._transitions, self._forced = reader, transitions, forced
            if self._answer:
                self._answer.truncate(length)

    def _fill_answer_mask(self, answer: "_AnswerGrammar", mask: Bitmask) -> None:
        """Held-back text may be part of the answer or the start of a marker, so allow the tokens that fit either."""
        machine = self._reader.machine
        if machine.rules.phase in ANCHORED:
            markers = marker_masks(machine.table, machine.rules, machine.held)
            if machine.aligned:
                answer.fill_mask_after(machine.pending, mask)
            else:  # The held text began inside a token that ended a marker, so the grammar can't take it.
                mask[:] = 0
            mask &= markers.not_straddling
            mask |= markers.continuing
        else:
            answer.matcher().fill_mask(mask)
            if machine.rules.edges:
                self._allow_wrapper(answer, mask)
        if not mask.any():
            raise RequestError("grammar_invalid", "decode", "The grammar allows no way to go on from the text so far.")

    def _allow_wrapper(self, answer: "_AnswerGrammar", mask: Bitmask) -> None:
        """Allow the marker that closes a complete answer. `mask` is the grammar's, not counting held-back tokens."""
        machine = self._reader.machine
        closing = marker_masks(machine.table, machine.rules, machine.held).continuing
        # Free text may end anywhere, also inside the token that begins the marker, as in `.</` of `.</response>`.
        is_free = self._reader.free_text and not self._reader.calling
        complete = (machine.aligned or is_free) and self._may_end(mask)
        if machine.pending:
            answer.fill_mask_after(machine.pending, mask)
        if complete:
            mask |= closing
        elif self._may_end(mask) and self._may_end(closing):
            # The answer's own text ends like the closing marker, and ending now would strip it. Require a real marker.
            mask &= mask_without(self._end_tokens, len(self._pieces))
            mask |= marker_masks(machine.table, machine.rules, "").continuing & ~closing

    def _may_end(self, mask: Bitmask) -> bool:
        return any(allows(mask, token) for token in self._end_tokens)


class _AnswerGrammar:
    """The answer's tokens, and a matcher that catches up with them only when it is needed."""

    def __init__(self, grammar: Grammar, open_matcher: Callable[[Grammar], Matcher]) -> None:
        self.tokens: list[int] = []
        self._open = partial(open_matcher, grammar)
        self._matcher: Matcher | None = None
        self._accepted = 0
        self._stale = 0
        """Tokens that the matcher has accepted beyond `_accepted`, and has yet to roll back."""

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        if self._accepted > length:
            self._stale += self._accepted - length
            self._accepted = length

    def matcher(self) -> Matcher:
        if self._matcher is None:
            self._matcher = self._open()
        if self._stale:
            self._matcher.rollback(self._stale)
            self._stale = 0
        while self._accepted < len(self.tokens):
            if not self._matcher.accept(self.tokens[self._accepted]):
                raise RequestError("internal", "decode", "The grammar refused a token that was already generated.")
            self._accepted += 1
        return self._matcher

    def fill_mask_after(self, tokens: tuple[int, ...], mask: Bitmask) -> None:
        """Fill the mask as if `tokens` were part of the answer. It is empty if the grammar rejects them."""
        matcher = self.matcher()
        for token in tokens:
            if not matcher.accept(token):
                mask[:] = 0
                return
            self._stale += 1
        matcher.fill_mask(mask)
