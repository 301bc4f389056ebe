"""Reads a whole turn: reasoning, the answer up to a stop string, the text of tool calls, and how it ends."""

import copy
from typing import Literal, Self

from ..schemas.job import Job
from .alphabet import as_bytes, as_symbols
from .machine import Part, ReasoningMachine, Text, is_cut_marker
from .output_format import OutputFormat
from .phases import THINKING
from .scanner import Scanner

MARKER_ROOM = 8
"""Enough tokens for the whitespace and the marker that may stand between reasoning and its answer."""


class TurnReader:
    def __init__(self, job: Job, output_format: OutputFormat) -> None:
        turn, self._sampling = job.turn, job.sampling
        if job.grammar and job.grammar.shortest_tokens:
            room = max(turn.min_answer_tokens, job.grammar.shortest_tokens + MARKER_ROOM)
            turn = turn.model_copy(update={"min_answer_tokens": room})
        self.has_grammar = bool(job.grammar or job.constraint or turn.answer or turn.tools)
        """Whether a grammar constrains what follows reasoning."""
        self.free_text = not self.has_grammar or bool(turn.tools and not turn.answer and not turn.tool_required)
        """Whether the answer may be any text. Only then can a stop string or stop token cut it."""
        table = output_format.table(gated=self.has_grammar, tools=bool(turn.tools))
        self.machine = ReasoningMachine(
            table,
            turn,
            max_tokens=job.sampling.max_tokens,
            verbatim=not self.free_text,
            skip_special_tokens=job.sampling.skip_special_tokens,
        )
        self.finish: Literal["stop", "length"] | None = None
        self.stop_reason: str | int | None = None
        """The stop string or stop token that ended the turn."""
        self.calling = False
        names = [tool.name for tool in turn.tools]
        openers = output_format.tools.openers(names) if output_format.tools and names else ()
        self._openers = Scanner(map(as_symbols, openers))
        self._stops = Scanner(map(as_symbols, job.sampling.stop))
        self._text_decides_nothing = not (self.has_grammar or job.sampling.stop)
        self._stop_tokens = frozenset(job.sampling.stop_token_ids)
        self._held_opener = self._held_stop = ""
        self._may_call = bool(names)
        self._must_call = turn.tool_required
        self._cut = False

    def snapshot(self) -> Self:
        twin = copy.copy(self)
        twin.machine = copy.copy(self.machine)
        return twin

    def skip(self, token: int) -> bool:
        """The fast path: count a token that can end neither reasoning nor the turn. If False, `feed` it."""
        if token in self._stop_tokens or self.finish:
            return False
        return self.machine.skip(token) or (self._text_decides_nothing and self.machine.skip_in_answer(token))

    def feed(self, token: int) -> list[Part]:
        if self.finish:
            return []
        machine = self.machine
        is_end = token in machine.table.alphabet.end_tokens
        if token in self._stop_tokens and not is_end and self._stop_token_counts():
            machine.generated += 1
            machine.released = ()
            self.finish, self.stop_reason = "stop", token
            return []
        parts = self._split(machine.feed(token))
        if is_end and (self.has_grammar or not self._sampling.ignore_eos or token in self._stop_tokens):
            self.finish = "stop"
        elif not self.finish and machine.generated >= self._sampling.max_tokens:
            self.finish = "length"
        return parts

    def flush(self) -> list[Part]:
        """Emit the text that was held back. Call it when the turn has ended."""
        cut = self.finish == "length"
        parts = self._split(self.machine.flush(cut=cut))
        rest = self._until_stop("" if self._holds_a_cut_call(cut) else self._held_opener) + self._held_stop
        self._held_opener = self._held_stop = ""
        return [*parts, Text("answer", rest)] if rest else parts

    def _holds_a_cut_call(self, cut: bool) -> bool:
        """Whether the held-back text is a cut-off call, to be dropped, and not the end of the answer."""
        if cut and is_cut_marker(self._held_opener, in_answer=True):
            return True
        return self._must_call or self.machine.table.alphabet.spells_control(self._held_opener)

    def _stop_token_counts(self) -> bool:
        if self.machine.forced or self.machine.generated < self._sampling.min_tokens:
            return False
        return not self.has_grammar or (
            self.free_text and not self.calling and self.machine.rules.phase not in THINKING
        )

    def _split(self, parts: list[Part]) -> list[Part]:
        if not (self._stops.markers or self._openers.markers):
            return parts
        split: list[Part] = []
        for part in parts:
            if not isinstance(part, Text) or part.channel != "answer":
                split.append(part)
            elif self.calling:
                split.append(Text("calls", part.symbols))
            else:
                text, self._held_opener = self._held_opener + part.symbols, ""
                split += self._read_free(text) if self.free_text else self._read_constrained(text)
        return [part for part in split if not isinstance(part, Text) or part.symbols]

    def _read_free(self, text: str) -> list[Text]:
        before, opener, rest = self._openers.split(text)
        answer = self._until_stop(before)
        if self._cut:
            return [Text("answer", answer)]
        if opener is None:
            self._held_opener = rest
            return [Text("answer", answer)]
        answer, self._held_stop, self.calling = answer + self._held_stop, "", True
        return [Text("answer", answer), Text("calls", opener + rest)]

    def _until_stop(self, text: str) -> str:
        """The part of the answer that is now known to come before any stop string."""
        if self._cut:
            return ""
        if not self.free_text:
            return text
        text, self._held_stop = self._held_stop + text, ""
        answer = ""
        while True:
            before, stop, rest = self._stops.split(text)
            if stop is None:
                self._held_stop = rest
            elif self.machine.generated <= self._sampling.min_tokens:
                answer, text = answer + before + stop, rest
                continue
            else:
                self.finish, self._cut, self.stop_reason = "stop", True, as_bytes(stop).decode()
                before += stop if self._sampling.include_stop_str_in_output else ""
            return answer + before

    def _read_constrained(self, text: str) -> list[Text]:
        """A constrained turn is calls or an answer. Only its start decides, since an answer may quote the opener."""
        if self._may_call and self._openers.leading(text):
            self.calling = True
            return [Text("calls", text)]
        if self._may_call and self._openers.may_become(text):
            self._held_opener = text
            return []
        self._may_call = False
        return [Text("answer", text)]
