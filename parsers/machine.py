"""Detects the end of reasoning. Decode and detokenize both run this state machine, so they cannot disagree.

`feed` takes one token. `_read` looks for the markers of the current phase, which `phases.py` lists, and `_change_phase`
emits the `Transition` that says reasoning has ended. `_watch_budget` forces that ending when the budget runs out.

The machine keeps only its partial match, so a token costs the same at any context length. Every field holds an
immutable value, so `copy.copy` makes a snapshot.
"""

from typing import Literal, NamedTuple

from ..schemas.events import ReasoningEndCause
from ..schemas.turn import Turn
from .alphabet import as_bytes
from .phases import ANCHORED, THINKING, Edge, Phase, PhaseTable
from .scanner import BLANKS

_STARTS = {"undecided": Phase.UNDECIDED, "reasoning": Phase.REASONING, "closed": Phase.CLOSED, "answer": Phase.ANSWER}


class Text(NamedTuple):
    channel: Literal["reasoning", "answer", "calls"]
    symbols: str
    """One character for each byte of UTF-8. The text may end in the middle of a multi-byte character."""


class Transition(NamedTuple):
    """Reasoning has ended."""

    cause: ReasoningEndCause
    reasoning_tokens: int


Part = Text | Transition


def is_cut_marker(held: str, *, in_answer: bool) -> bool:
    """Whether the start of a marker, at the end of a cut turn, is dropped. A word, or an answer's lone `<`, is text."""
    held = held.strip(BLANKS)
    return len(held) > in_answer and not (held.isascii() and held.isalpha())


class ReasoningMachine:
    def __init__(
        self, table: PhaseTable, turn: Turn, *, max_tokens: int, verbatim: bool, skip_special_tokens: bool = True
    ) -> None:
        """With `verbatim`, the answer is not trimmed, so it is exactly the text that the grammar matched."""
        self.table = table
        self.rules = table.rules[_STARTS[turn.start] if table.format else Phase.ANSWER]
        self.generated = 0
        self.reasoning_tokens = 0
        """The tokens of reasoning so far, without its markers and headers."""
        self.held = ""
        """The symbols that are held back, because they may be the start of a marker."""
        self.pending: tuple[int, ...] = ()
        """The tokens that `held` came from, except those that were only whitespace before a marker."""
        self.released: tuple[int, ...] = ()
        """The tokens that the last `feed` found to be part of the answer. Decode passes them to the grammar."""
        self.forced: tuple[int, ...] = ()
        """The closing tokens that the model must still write, once the thinking budget has run out."""
        self._verbatim = verbatim
        self._shown = table.alphabet.visible if skip_special_tokens else table.alphabet.spelled
        self._trim = turn.trim_start or turn.start == "closed"
        self._thinking = self.rules.phase is Phase.REASONING
        self._waited = 0
        self._max_tokens = max_tokens
        self._budget = max_tokens if turn.thinking_token_budget is None else turn.thinking_token_budget
        room = turn.min_answer_tokens
        self._close_at = max_tokens - room - len(table.closing) if room else max_tokens
        self._marker_starts = table.marker_starts
        self._skip_until = 0
        self._watch_budget([])

    def skip(self, token: int) -> bool:
        """The fast path: count a reasoning token that can't start a marker or hit a limit. If False, `feed` it."""
        if self.generated < self._skip_until and token not in self._marker_starts:
            self.generated += 1
            self.reasoning_tokens += 1
            return True
        return False

    def skip_in_answer(self, token: int) -> bool:
        """The same fast path for an answer that has no grammar. The token is not put in `released`."""
        plain = self.rules.phase is Phase.ANSWER and not (self.held or self._trim)
        if plain and token not in self.table.marker_starts_in_answer and self.generated + 1 < self._max_tokens:
            self.generated += 1
            return True
        return False

    def text_of_skipped(self, tokens: list[int]) -> Text:
        """The text of the tokens that were skipped. Call it before the next `feed`, which may change the phase."""
        alphabet = self.table.alphabet
        symbols = self._shown("".join(map(alphabet.of_token, tokens)))
        return Text("answer" if self.rules.phase is Phase.ANSWER else "reasoning", symbols)

    def feed(self, token: int) -> list[Part]:
        parts: list[Part] = []
        self.generated += 1
        self.released = ()
        if self.forced and token == self.forced[0]:
            self.forced = self.forced[1:]
            if not self.forced:
                self._change_phase(Edge(Phase.ANSWER, "budget"), parts)
            return parts
        self.forced = ()
        self.pending += (token,)
        self._waited += 1
        text, self.held = self.held + self.table.alphabet.of_token(token), ""
        while text:
            text = self._read(text, parts)
        if self.rules.max_tokens is not None and self._waited > self.rules.max_tokens:
            self._change_phase(Edge(Phase.REASONING), parts)
        self._watch_budget(parts)
        return parts

    def flush(self, *, cut: bool = False) -> list[Part]:
        """Emit the text that was held back. Call it when the turn has ended, with `cut` if `max_tokens` did it."""
        parts: list[Part] = []
        text, self.held, self.released = self.held, "", ()
        self._skip_until = 0
        is_marker = cut and is_cut_marker(text, in_answer=self.rules.phase is Phase.ANSWER)
        if is_marker or self.table.alphabet.starts_with_control(text.lstrip(BLANKS)):
            self.pending = ()  # The turn ended inside a marker, which is not text for the user.
            return parts
        if self.rules.phase in ANCHORED:
            text = self._begin_answer(text)
        self._emit(text, self._take_pending(0), parts)
        return parts

    @property
    def aligned(self) -> bool:
        """Whether `held` begins at the start of a token."""
        return self._span() <= len(self.held)

    def _read(self, text: str, parts: list[Part]) -> str:
        """Consume `text` up to the end of its first marker, and return the rest."""
        found = self.rules.read(text)
        if found is None:
            return self._begin_answer(text)
        before, marker, rest = found
        if marker is None:
            self.held = rest
            all_gap = self.rules.phase in ANCHORED and not rest.strip(BLANKS)
            self._emit(before, self._take_pending(0 if all_gap else len(rest)), parts)
            return ""
        tokens = self._take_pending(len(marker) + len(rest))
        if self._span() > len(marker) + len(rest):
            tokens += self.pending[:1]
        self._emit(before, tokens, parts)
        edge = self.rules.edges[marker]
        if edge.target is Phase.REASONING and not rest.strip(BLANKS):
            rest = ""  # Whitespace in the opener's last token is not reasoning, and uses no budget.
        self._take_pending(len(rest))
        self._change_phase(edge, parts)
        return rest

    def _begin_answer(self, text: str) -> str:
        format = self.table.format
        unknown_header = format and format.pause and self.table.alphabet.starts_with_control(text)
        self.rules = self.table.rules[Phase.PAUSED if unknown_header and not self.table.has_grammar else Phase.ANSWER]
        return text[max(len(text) - self._span(), 0) :] if self._verbatim else text

    def _emit(self, symbols: str, tokens: tuple[int, ...], parts: list[Part]) -> None:
        alphabet = self.table.alphabet
        if self.rules.phase is Phase.REASONING:
            self.reasoning_tokens += sum(token not in alphabet.end_tokens for token in tokens)
            if text := self._shown(symbols):
                parts.append(Text("reasoning", text))
        elif self.rules.phase is Phase.ANSWER:
            self.released += tokens
            # A grammar allows only the control tokens that it names, so under one they are part of the text.
            text = alphabet.spelled(symbols) if self.table.has_grammar else self._shown(symbols)
            if self._trim and not self._verbatim:
                text = text.lstrip(BLANKS)
                self._trim = not text
            if text:
                parts.append(Text("answer", text))

    def _change_phase(self, edge: Edge, parts: list[Part]) -> None:
        if self.rules.phase is not Phase.ANSWER:
            self._trim = True
        # A repeated pause does not restart the count, or a run of pauses could outlast any thinking budget.
        if not (self.rules.phase is edge.target is Phase.PAUSED):
            self._waited = 0
        self.rules = self.table.rules[edge.target]
        if edge.target is Phase.REASONING:
            self._thinking = True
        elif self._thinking and edge.target not in THINKING:
            self._thinking = False
            parts.append(Transition(edge.cause, self.reasoning_tokens))
        if edge.opens_calls:
            self._emit(self.table.opener, self.table.opener_tokens, parts)

    def _watch_budget(self, parts: list[Part]) -> None:
        self._skip_until = 0
        if self.rules.phase is not Phase.REASONING:
            return
        left = min(self._budget - self.reasoning_tokens - len(self.pending), self._close_at - self.generated)
        if left > 0:
            if not self.held:
                self._skip_until = min(self.generated + left, self._max_tokens) - 1
        elif self.generated < self._max_tokens and not self._may_be_opening_calls():
            self.forced = self._finish_marker()
            if self.forced:
                self.reasoning_tokens += not self.aligned
            else:
                self._emit(self.held, self.pending, parts)
                self.forced = self.table.closing
            self.held, self.pending = "", ()

    def _may_be_opening_calls(self) -> bool:
        """Whether the model began a tool-call opener within its budget. If so, it is allowed to finish it."""
        in_time = self.reasoning_tokens < self._budget and self.generated - len(self.pending) < self._close_at
        openers = (marker for marker, edge in self.rules.edges.items() if edge.opens_calls)
        return bool(self.held) and in_time and any(marker.startswith(self.held) for marker in openers)

    def _finish_marker(self) -> tuple[int, ...]:
        """The tokens that complete the closing sequence if the model has begun to write it, or else none."""
        alphabet, format = self.table.alphabet, self.table.format
        closing = alphabet.of_marker(format.forced_closing.lstrip(BLANKS)) if format and self.held else ""
        if not closing or not closing.startswith(self.held):
            return ()
        try:
            return tuple(alphabet.vocabulary.encode(as_bytes(alphabet.spelled(closing[len(self.held) :])).decode()))
        except UnicodeDecodeError:
            return ()

    def _take_pending(self, keep: int) -> tuple[int, ...]:
        """Remove and return the pending tokens that lie wholly before the last `keep` symbols."""
        index = len(self.pending)
        while keep > 0 and index:
            index -= 1
            keep -= len(self.table.alphabet.of_token(self.pending[index]))
        taken, self.pending = self.pending[:index], self.pending[index:]
        return taken

    def _span(self) -> int:
        return sum(len(self.table.alphabet.of_token(token)) for token in self.pending)
