"""The one machine that tells reasoning from answer, for decode and detokenize alike.

It is fed one token at a time and keeps only its partial match, so a token costs the same at any context length.
Every field is immutable, which makes `copy.copy` a snapshot.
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
    """Bytes alone. A character may be cut in two."""


class Transition(NamedTuple):
    cause: ReasoningEndCause
    reasoning_tokens: int


Part = Text | Transition


class ReasoningMachine:
    def __init__(self, table: PhaseTable, turn: Turn, *, max_tokens: int, verbatim: bool) -> None:
        """A `verbatim` answer is exactly the text that its grammar saw."""
        self.table = table
        self.rules = table.rules[_STARTS[turn.start] if table.format else Phase.ANSWER]
        self.generated = 0
        self.reasoning_tokens = 0
        """Markers and headers are not counted."""
        self.held = ""
        """The symbols that may yet turn out to be a marker."""
        self.pending: tuple[int, ...] = ()
        """The tokens behind `held`, less those that were all gap."""
        self.released: tuple[int, ...] = ()
        """The tokens that the last `feed` gave to the answer."""
        self.forced: tuple[int, ...] = ()
        """What is left of the closing sequence, once a budget has run out."""
        self._verbatim = verbatim
        self._trim = turn.trim_start or turn.start == "closed"
        self._thinking = self.rules.phase is Phase.REASONING
        self._waited = 0
        self._max_tokens = max_tokens
        self._budget = max_tokens if turn.thinking_token_budget is None else turn.thinking_token_budget
        room = turn.min_answer_tokens
        self._close_at = max_tokens - room - len(table.closing) if room else max_tokens
        self._eventful = table.eventful
        self._uneventful_until = 0
        self._watch_budget([])

    def skip(self, token: int) -> bool:
        """Take a token if it is a plain piece of reasoning that changes nothing else. Otherwise `feed` it."""
        if self.generated < self._uneventful_until and token not in self._eventful:
            self.generated += 1
            self.reasoning_tokens += 1
            return True
        return False

    def skip_in_answer(self, token: int) -> bool:
        """As `skip`, in an answer that no grammar holds. The token is not `released`."""
        plain = self.rules.phase is Phase.ANSWER and not (self.held or self._trim)
        if plain and token not in self.table.eventful_in_answer and self.generated + 1 < self._max_tokens:
            self.generated += 1
            return True
        return False

    def text_of_skipped(self, tokens: list[int]) -> Text:
        """Ask before the next `feed`."""
        alphabet = self.table.alphabet
        symbols = alphabet.visible("".join(map(alphabet.of_token, tokens)))
        return Text("answer" if self.rules.phase is Phase.ANSWER else "reasoning", symbols)

    def feed(self, token: int) -> list[Part]:
        parts: list[Part] = []
        self.generated += 1
        self.released = ()
        if self.forced and token == self.forced[0]:
            self.forced = self.forced[1:]
            if not self.forced:
                self._follow(Edge(Phase.ANSWER, "budget"), parts)
            return parts
        self.forced = ()
        self.pending += (token,)
        self._waited += 1
        text, self.held = self.held + self.table.alphabet.of_token(token), ""
        while text:
            text = self._read(text, parts)
        if self.rules.max_tokens is not None and self._waited > self.rules.max_tokens:
            self._follow(Edge(Phase.REASONING), parts)
        self._watch_budget(parts)
        return parts

    def flush(self) -> list[Part]:
        """Give up what is held: nothing more will come."""
        parts: list[Part] = []
        text, self.held, self.released = self.held, "", ()
        self._uneventful_until = 0
        if self.table.alphabet.starts_with_control(text.lstrip(BLANKS)):
            self.pending = ()  # A marker that was cut short.
            return parts
        if self.rules.phase in ANCHORED:
            text = self._begin_answer(text)
        self._emit(text, self._take_pending(0), parts)
        return parts

    @property
    def aligned(self) -> bool:
        """Whether what is held begins at the start of a token."""
        return self._span() <= len(self.held)

    def _read(self, text: str, parts: list[Part]) -> str:
        """Consume `text` up to the next change of phase, and give back the rest."""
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
            rest = ""  # Padding in the opener's last token is no thought, and costs no budget.
        self._take_pending(len(rest))
        self._follow(edge, parts)
        return rest

    def _begin_answer(self, text: str) -> str:
        format = self.table.format
        unknown_header = format and format.pause and self.table.alphabet.starts_with_control(text)
        self.rules = self.table.rules[Phase.PAUSED if unknown_header and not self.table.gated else Phase.ANSWER]
        return text[max(len(text) - self._span(), 0) :] if self._verbatim else text

    def _emit(self, symbols: str, tokens: tuple[int, ...], parts: list[Part]) -> None:
        alphabet = self.table.alphabet
        if self.rules.phase is Phase.REASONING:
            self.reasoning_tokens += sum(token not in alphabet.end_tokens for token in tokens)
            if text := alphabet.visible(symbols):
                parts.append(Text("reasoning", text))
        elif self.rules.phase is Phase.ANSWER:
            self.released += tokens
            # A grammar lets through only the control tokens that it names, and those are part of its text.
            text = alphabet.spelled(symbols) if self.table.gated else alphabet.visible(symbols)
            if self._trim and not self._verbatim:
                text = text.lstrip(BLANKS)
                self._trim = not text
            if text:
                parts.append(Text("answer", text))

    def _follow(self, edge: Edge, parts: list[Part]) -> None:
        if self.rules.phase is not Phase.ANSWER:
            self._trim = True
        if not (self.rules.phase is edge.target is Phase.PAUSED):  # Or a run of pauses would outlast any budget.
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
        self._uneventful_until = 0
        if self.rules.phase is not Phase.REASONING:
            return
        left = min(self._budget - self.reasoning_tokens - len(self.pending), self._close_at - self.generated)
        if left > 0:
            if not self.held:
                self._uneventful_until = min(self.generated + left, self._max_tokens) - 1
        elif self.generated < self._max_tokens and not self._may_be_opening_calls():
            self.forced = self._finish_marker()
            if self.forced:
                self.reasoning_tokens += not self.aligned
            else:
                self._emit(self.held, self.pending, parts)
                self.forced = self.table.closing
            self.held, self.pending = "", ()

    def _may_be_opening_calls(self) -> bool:
        """An opener that began within the budget gets the few tokens that it needs."""
        in_time = self.reasoning_tokens < self._budget and self.generated - len(self.pending) < self._close_at
        openers = (marker for marker, edge in self.rules.edges.items() if edge.opens_calls)
        return bool(self.held) and in_time and any(marker.startswith(self.held) for marker in openers)

    def _finish_marker(self) -> tuple[int, ...]:
        """The rest of the closing sequence, where the model has begun it by itself."""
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
