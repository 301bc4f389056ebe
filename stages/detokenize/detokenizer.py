"""Turns one request's tokens into events. The same calls give the same events, so a takeover can replay them."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from ...parsers.machine import Part, Transition
from ...parsers.output_format import OutputFormat
from ...parsers.reader import TurnReader
from ...parsers.scanner import BLANKS
from ...parsers.tool_calls import CallParser
from ...schemas.events import (
    MAX_LOGPROBS_BYTES,
    Content,
    Event,
    Logprob,
    Reasoning,
    ReasoningEnd,
    ToolCallDelta,
    TopLogprob,
    logprobs_bytes,
)
from ...schemas.job import Job
from ...schemas.results import FunctionCall, Message, ToolCall
from ...schemas.tokens import Closing, TokenLogprobs
from ..grammar.outline import outline_of
from .channel import Channel
from .fields import Answer, is_json

_MAX_CHARACTER_BYTES = 4
_LOGPROBS_PER_EVENT = 100
# Past this they go ahead of their text, which may be held back or empty for any time. They go in full events, so that
# the number of events is release 1's: a worker that takes over skips that many.
_MAX_UNSENT_LOGPROBS = 128
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


@dataclass
class _Call:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    announced: bool = False


class _Segment(NamedTuple):
    """Text for a channel or a tool call (by index), or a transition. Consecutive text for one `target` is one event."""

    target: Literal["reasoning", "content"] | int | Transition
    text: str = ""


class Detokenizer:
    def __init__(self, job: Job, output_format: OutputFormat, *, call_id_seed: str) -> None:
        self._reader = TurnReader(job, output_format)
        self._pieces = output_format.vocabulary.pieces
        self._end_tokens = output_format.vocabulary.end_tokens
        self._call_id_seed = call_id_seed
        self._hidden = None if job.sampling.include_reasoning else "reasoning"
        turn = job.turn
        # A prompt may end in the middle of reasoning, and then a leading space is part of the text.
        self._reasoning = Channel(trim_start="\n" if turn.start == "reasoning" else BLANKS, hold_end=True)
        self._content = Channel(hold_end=bool(turn.tools) and self._reader.free_text)
        self._call_text = Channel()
        self._parser = CallParser(output_format.tools, turn.tools) if output_format.tools and turn.tools else None
        self._calls: list[_Call] = []
        self._sampling, self._outline = job.sampling, job.grammar.outline if job.grammar else None
        self._token_ends = array("I") if self._outline or job.sampling.field_confidence else None
        """The content's length after each token."""
        self._chances = array("d")
        self._closings: list[Closing] = []
        self._reports_logprobs = False
        self._waiting: deque[tuple[int, TokenLogprobs]] = deque()
        self._unsent: list[Logprob] = []
        self._is_text_overdue = False
        if not self._reader.has_grammar:
            tail = b"".join(self._pieces[token] for token in job.prompt[-_MAX_CHARACTER_BYTES:])
            (self._reasoning if turn.start == "reasoning" else self._content).continue_after(tail)

    @property
    def completion_tokens(self) -> int:
        return self._reader.machine.generated

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.machine.reasoning_tokens

    @property
    def stop_reason(self) -> str | int | None:
        return "repetition" if self._closings and self._reader.free_text else self._reader.stop_reason

    def note(self, chances: Iterable[float], closings: Iterable[Closing]) -> None:
        """Take what decode logged beside some tokens."""
        self._chances.extend(chances)
        self._closings += closings

    def fields(self, decode_reason: str) -> tuple[tuple[str, ...] | None, dict[str, float] | None]:
        """`shortened` and `confidence`, once the answer has ended. Neither is given for JSON that is not whole."""
        text = self._content.text
        if self._token_ends is None or decode_reason not in ("stop", "length") or not is_json(text):
            return None, None
        closings, was_closed = self._closings, self._sampling.close_on_length and decode_reason == "length"
        if was_closed and not any(each.is_last for each in closings):  # It was valid as it stood, with no token to log.
            closings = [*closings, Closing(start=len(self._token_ends), tokens=0, is_last=True)]
        answer = Answer(text, self._token_ends, closings, outline_of(self._outline) if self._outline else None)
        confidence = answer.confidence(self._chances) if self._sampling.field_confidence else None
        return answer.shortened() if closings else None, confidence

    def feed(self, tokens: Iterable[int], logprobs: Sequence[TokenLogprobs] | None = None) -> list[Event]:
        events: list[Event] = []
        segments: list[_Segment] = []
        skipped: list[int] = []
        for index, token in enumerate(tokens):
            if not logprobs and self._reader.skip(token):
                skipped.append(token)
                self._note_token_end()
                continue
            self._route_skipped(skipped, segments)
            if self._reader.finish:
                break
            parts = self._reader.feed(token)
            if logprobs:
                self._reports_logprobs = True
                self._waiting.append((token, logprobs[index]))
                self._collect_logprobs()
            self._route(parts, segments)
            self._note_token_end()
            if self._is_text_overdue or len(self._unsent) >= _LOGPROBS_PER_EVENT:
                events += self._events(segments)
                segments = []
            if len(self._unsent) >= _MAX_UNSENT_LOGPROBS:
                events.append(self._event_with_logprobs(""))
                self._is_text_overdue = True
        self._route_skipped(skipped, segments)
        return events + self._events(segments)

    def flush(self) -> list[Event]:
        segments: list[_Segment] = []
        parts = self._reader.flush()
        self._collect_logprobs()
        self._route(parts, segments)
        segments += [_Segment("reasoning", self._reasoning.flush()), _Segment("content", self._content.flush())]
        return self._events(segments)

    def message(self) -> Message:
        calls = tuple(
            ToolCall(id=call.id, function=FunctionCall(name=call.name, arguments="".join(call.arguments)))
            for call in self._calls
        )
        content = self._content.text
        return Message(
            content=content if content or not calls else None,
            reasoning=None if self._hidden else self._reasoning.text or None,
            tool_calls=calls or None,
        )

    def finish_reason(self, decode_reason: Literal["stop", "length", "cancelled"]) -> str:
        if decode_reason == "stop" and self._closings:
            return "length"
        return "tool_calls" if decode_reason == "stop" and self._parser and self._parser.whole else decode_reason

    def _note_token_end(self) -> None:
        if self._token_ends is not None:
            self._token_ends.append(len(self._content))

    def _route_skipped(self, skipped: list[int], segments: list[_Segment]) -> None:
        if skipped:
            self._route([self._reader.machine.text_of_skipped(skipped)], segments)
            skipped.clear()

    def _route(self, parts: list[Part], segments: list[_Segment]) -> None:
        for part in parts:
            if isinstance(part, Transition):
                segments += [_Segment("reasoning", self._reasoning.pause(cut=part.cause == "budget")), _Segment(part)]
            elif part.channel == "reasoning":
                segments.append(_Segment("reasoning", self._reasoning.feed(part.symbols)))
            elif part.channel == "answer":
                segments.append(_Segment("content", self._content.feed(part.symbols)))
            elif self._parser:
                segments.append(_Segment("content", self._content.pause()))
                for name, arguments in self._parser.feed(self._call_text.feed(part.symbols)):
                    if name is not None:
                        self._calls.append(_Call(self._next_call_id(), name))
                    segments.append(_Segment(len(self._calls) - 1, arguments))

    def _events(self, segments: list[_Segment]) -> list[Event]:
        events: list[Event] = []
        kept = (segment for segment in segments if segment.text or not isinstance(segment.target, str))
        for target, group in groupby(kept, key=lambda segment: segment.target):
            texts = [segment.text for segment in group]
            if target == self._hidden:
                continue
            if isinstance(target, Transition):
                events += [ReasoningEnd(reasoning_tokens=target.reasoning_tokens, cause=target.cause)] * len(texts)
            elif isinstance(target, int):
                events.append(self._call_event(target, "".join(texts)))
            elif target == "reasoning":
                events.append(Reasoning(text="".join(texts)))
            else:
                events += self._content_events("".join(texts))
        return events

    def _content_events(self, text: str) -> list[Content]:
        if not self._reports_logprobs:
            return [Content(text=text)]
        # The logprobs need several events only if a long stop string held their text back, or their tokens are long.
        events, self._is_text_overdue = [self._event_with_logprobs(text)], False
        while self._unsent:
            events.append(self._event_with_logprobs(""))
        return events

    def _event_with_logprobs(self, text: str) -> Content:
        count = _LOGPROBS_PER_EVENT
        while count > 1 and logprobs_bytes(self._unsent[:count]) > MAX_LOGPROBS_BYTES:
            count //= 2
        logprobs, self._unsent = tuple(self._unsent[:count]), self._unsent[count:]
        return Content(text=text, logprobs=logprobs)

    def _call_event(self, index: int, arguments: str) -> ToolCallDelta:
        call = self._calls[index]
        call.arguments.append(arguments)
        if call.announced:
            return ToolCallDelta(index=index, arguments=arguments)
        call.announced = True
        return ToolCallDelta(index=index, arguments=arguments, call_id=call.id, name=call.name)

    def _next_call_id(self) -> str:
        return "call_" + hashlib.sha256(f"{self._call_id_seed}:{len(self._calls)}".encode()).hexdigest()[:24]

    def _collect_logprobs(self) -> None:
        """Keep the log probabilities of the tokens that just became part of the answer."""
        machine = self._reader.machine
        for token in () if self._reader.calling else machine.released:
            # Tokens that wait before this one were reasoning, a marker or whitespace, which have no logprobs reported.
            while self._waiting and self._waiting[0][0] != token:
                self._waiting.popleft()
            if self._waiting and token not in self._end_tokens:
                scores = self._waiting.popleft()[1]
                top = tuple(self._describe(*each) for each in scores.top)
                self._unsent.append(Logprob(**dict(self._describe(token, scores.logprob)), top_logprobs=top))
        while len(self._waiting) > len(machine.pending):
            self._waiting.popleft()

    def _describe(self, token: int, logprob: float) -> TopLogprob:
        piece = self._pieces[token]
        return TopLogprob(
            token=piece.decode(errors="replace"), logprob=max(logprob, _LOWEST_LOGPROB), bytes=tuple(piece)
        )
