"""The transition table of `machine.py`: for each phase of a turn, the markers that count and where each leads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from ..schemas.events import ReasoningEndCause
from .alphabet import END, Alphabet, as_symbols
from .formats import ReasoningFormat
from .scanner import BLANKS, Scanner
from .tool_formats import ToolFormat

MAX_GAP_BYTES = 4
"""The most whitespace that may come before a marker or an answer. No family writes more than three bytes."""
MAX_PAUSE_TOKENS = 32


class Phase(Enum):
    UNDECIDED = auto()
    REASONING = auto()
    PAUSED = auto()
    """After a `pause` marker, in the header of the next message."""
    HEADER = auto()
    """Between `close` and `header_end`."""
    CLOSED = auto()
    """Between reasoning and the answer's wrapper."""
    WRAPPED = auto()
    """Between the wrapper and the answer."""
    ANSWER = auto()


ANCHORED = (Phase.UNDECIDED, Phase.CLOSED, Phase.WRAPPED)
"""In these phases a marker counts only if nothing but whitespace precedes it. Any other text begins the answer."""
THINKING = (Phase.REASONING, Phase.PAUSED, Phase.HEADER)


class Edge(NamedTuple):
    target: Phase
    cause: ReasoningEndCause = "marker"
    opens_calls: bool = False


@dataclass(frozen=True, eq=False)
class Rules:
    """The markers that count in one phase."""

    phase: Phase
    edges: Mapping[str, Edge]
    scanner: Scanner
    max_tokens: int | None
    """How many tokens a header may have. A longer one is taken not to be a header, and reasoning goes on."""

    def read(self, text: str) -> tuple[str, str | None, str] | None:
        """Split as `Scanner.split` does. Return None if the phase is anchored and `text` begins the answer."""
        if self.phase not in ANCHORED:
            return self.scanner.split(text)
        body = text.lstrip(BLANKS)
        if len(text) - len(body) > MAX_GAP_BYTES:
            return None
        if marker := self.scanner.leading(body):
            return "", marker, body[len(marker) :]
        return ("", None, text) if not body or self.scanner.may_become(body) else None


class PhaseTable:
    """With `has_grammar`, the first close is final, and the only markers after it are those that end the turn."""

    def __init__(
        self, alphabet: Alphabet, format: ReasoningFormat | None, tools: ToolFormat | None, *, has_grammar: bool
    ) -> None:
        self.alphabet = alphabet
        self.format = format
        self.has_grammar = has_grammar
        self._edges: dict[Phase, dict[str, Edge]] = {phase: {} for phase in Phase}
        if format:
            self._add_reasoning(format)
            self._add_wrapper(format)
        if format and tools:
            self._add_calls(tools)
        limits = {Phase.PAUSED: MAX_PAUSE_TOKENS, Phase.HEADER: format.max_header_tokens if format else 0}
        self.rules = {
            phase: Rules(phase, edges, Scanner(edges), limits.get(phase)) for phase, edges in self._edges.items()
        }
        self.marker_starts = alphabet.tokens_with({END, *self.rules[Phase.REASONING].scanner.initials})
        """The tokens that can start a marker inside reasoning. The machine only counts any other token."""
        self.marker_starts_in_answer = alphabet.tokens_with({END, *self.rules[Phase.ANSWER].scanner.initials})
        markers = {marker for edges in self._edges.values() for marker in edges}
        self.near_markers = alphabet.tokens_near(markers, BLANKS) if has_grammar else []
        """The only tokens that a mask around a marker must examine. Found at start-up, so that no step waits for it."""
        self._opener_text = tools.opener if tools else ""
        self.opener = as_symbols(self._opener_text)

    # These two are lazy, so that a process that reads no turns never builds the tokenizer.
    @cached_property
    def closing(self) -> tuple[int, ...]:
        return tuple(self.alphabet.vocabulary.encode(self.format.forced_closing)) if self.format else ()

    @cached_property
    def opener_tokens(self) -> tuple[int, ...]:
        return tuple(self.alphabet.vocabulary.encode(self._opener_text)) if self._opener_text else ()

    def _add_reasoning(self, format: ReasoningFormat) -> None:
        opens, reasoning = self._bind(format.opens), Edge(Phase.REASONING)
        self._add([Phase.UNDECIDED], opens, reasoning)
        # A model may repeat the opener that the prompt wrote. Drop only a token: plain text may be a quotation.
        self._add([Phase.REASONING], [marker for marker in opens if ord(marker[0]) > 255], reasoning)
        if format.reopens and not self.has_grammar:
            self._add([Phase.CLOSED, Phase.WRAPPED, Phase.ANSWER], opens, reasoning)
        closed = Edge(Phase.HEADER if format.header_end else Phase.CLOSED)
        self._add([Phase.UNDECIDED, *THINKING], self._bind(format.closes), closed)
        self._add([Phase.HEADER], self._bind([format.header_end]), Edge(Phase.ANSWER))
        self._add([Phase.PAUSED], self._bind([format.header_end]), reasoning)
        pausable = THINKING if self.has_grammar else (*THINKING, Phase.ANSWER)
        self._add(pausable, self._bind([format.pause]), Edge(Phase.PAUSED))

    def _add_wrapper(self, format: ReasoningFormat) -> None:
        is_control = self.alphabet.starts_with_control
        opens = self._bind([format.answer_open])
        self._add([Phase.UNDECIDED, Phase.CLOSED], opens, Edge(Phase.WRAPPED))
        self._add([Phase.REASONING], filter(is_control, opens), Edge(Phase.WRAPPED, "implicit"))
        closers = self._bind([format.answer_close, format.turn_close])
        # A closer counts only right before the end token, since an answer may well quote it.
        for closer in {*closers, "".join(closers)} - {""}:
            pads = [""] if is_control(closer) else ["", "\n"]
            endings = [before + closer + after + END for before in pads for after in pads]
            self._add([Phase.ANSWER], endings, Edge(Phase.ANSWER))
        if not self.has_grammar and not format.header_end:
            stray = filter(is_control, [*opens, *closers, *self._bind(format.closes)])
            self._add([Phase.ANSWER], stray, Edge(Phase.ANSWER))

    def _add_calls(self, tools: ToolFormat) -> None:
        phases = [Phase.UNDECIDED, Phase.PAUSED] if tools.in_header else [Phase.REASONING]
        if tools.opener not in tools.implicit:  # The opener itself needs no edge here: it begins the answer.
            phases.append(Phase.CLOSED)
        self._add(phases, self._bind(tools.implicit), Edge(Phase.ANSWER, "implicit", opens_calls=True))

    def _bind(self, markers: Iterable[str | None]) -> list[str]:
        # Markers are matched without the whitespace around them, because a model may write more or less of it.
        texts = [marker.strip(BLANKS) for marker in markers if marker]
        spelled = map(as_symbols, texts) if self.format and self.format.match_spelled else ()
        return list(dict.fromkeys([*map(self.alphabet.of_marker, texts), *spelled]))

    def _add(self, phases: Iterable[Phase], markers: Iterable[str], edge: Edge) -> None:
        for marker in markers:
            for phase in phases:
                # If one marker is both `open` and `close`, its first use must open, so that edge is not overwritten.
                if phase is not Phase.UNDECIDED or marker not in self._edges[phase]:
                    self._edges[phase][marker] = edge
