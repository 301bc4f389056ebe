"""Watches the tokens that a request really takes, and makes its guide force a way out when one is needed.

Invariant: under `on_length: "close"`, the shortest ending fits in the tokens that are left. A token that would break
that is not taken, and the ending comes in its place. That token is in no log, so the place of the closing is logged.
"""

from collections import deque
from functools import lru_cache

from ....parsers.alphabet import as_bytes
from ....parsers.machine import Text
from ....parsers.output_format import OutputFormat
from ....parsers.phases import THINKING, Phase
from ....parsers.reader import MARKER_ROOM, TurnReader
from ....parsers.vocabulary import Vocabulary
from ....schemas.job import Job
from ....schemas.tokens import Closing
from ...grammar.outline import MAX_BYTES_OF_A_LENGTH, outline_of, tokens_of
from ..guidance.guide import Guide
from .position import Position
from .repetition import LoopDetector

# A character is begun only with this much to spare, so that its last bytes seldom have to be made up.
_CHARACTER_ROOM = 2
# The outline is followed on the step thread, so a grammar that takes more work than this is left to be cut.
_FREE_VISITS, _VISITS_OF_A_TOKEN = 100_000, 2000
_CACHED_ENDING_CHARS = 2048
# A long ending is spelled out again only once the limit is this near to it.
_LONG_ENDING, _LONG_ENDING_MARGIN = 256, 32


class Finisher:
    def __init__(self, job: Job, output_format: OutputFormat, guide: Guide) -> None:
        self._guide, self._sampling, self._vocabulary = guide, job.sampling, output_format.vocabulary
        self._reader = TurnReader(job, output_format)
        self._outline = outline_of(job.grammar.outline) if job.grammar and job.grammar.outline else None
        self._position = Position(self._outline.start if self._outline else ())
        self._next: tuple[int, TurnReader, Position] | None = None
        self._visits_left = _FREE_VISITS
        self._measured = 0, 0
        """The length and the tokens of the last long ending."""
        self._is_closing = False
        repetition = job.sampling.repetition
        self._loops = LoopDetector(repetition) if repetition else None
        self._depths: deque[int] = deque(maxlen=repetition.max_pattern_size * repetition.min_count if repetition else 0)
        self._forced_until = 0
        self.closings: list[Closing] = []
        """Those that the engine has not taken yet."""

    def choose(self, token: int) -> int | None:
        """The token to take for the one that was sampled or forced. None if the answer ends without another."""
        if self._is_closing or not self._sampling.close_on_length or self._leaves_room(token):
            return token
        return next(iter(self.close()), None)

    def close(self) -> tuple[int, ...]:
        """Force the shortest ending, and then finish."""
        self._visits_left = _FREE_VISITS
        tokens = self._ending(self._settled(self._reader, self._position)) or ()
        self._is_closing = True
        self._guide.force(tokens, then_finish=True)
        self.closings.append(Closing(start=self._reader.machine.generated, is_last=True, tokens=len(tokens)))
        return tokens

    def advance(self, token: int) -> None:
        """Call it after the guide's `advance`."""
        if self._is_closing:
            return
        self._reader, self._position = self._after(token)
        self._next, self._visits_left = None, min(self._visits_left + _VISITS_OF_A_TOKEN, _FREE_VISITS)
        if self._loops and not self._reader.finish:
            self._leave_loop(self._loops, token)

    def _leave_loop(self, loops: LoopDetector, token: int) -> None:
        machine = self._reader.machine
        if self._outline and (machine.rules.phase is not Phase.ANSWER or machine.generated <= self._forced_until):
            return
        self._depths.append(self._position.lowest_depth)
        if not (length := loops.add(token)):
            return
        if not self._outline:
            self._guide.force((), then_finish=True)
            self.closings.append(Closing(start=machine.generated, is_last=True, tokens=0))
            return
        # A loop may have begun with what opened its list, so only its last rounds say which value it is in.
        depth = min(self._depths[-back] for back in range(1, (length + 1) // 2 + 1))
        position = self._settled(self._reader, self._position)
        if not position.unfinished and (tokens := self._ending(position, depth)):
            self._guide.force(tokens, then_finish=False)
            self.closings.append(Closing(start=machine.generated, is_last=False, tokens=len(tokens)))
            self._forced_until = machine.generated + len(tokens)
            loops.reset()

    def _leaves_room(self, token: int) -> bool:
        reader, position = self._after(token)
        if reader.finish == "stop" or self._outline is None:
            return True
        left, settled = self._sampling.max_tokens - reader.machine.generated, self._settled(reader, position)
        if settled.state:
            needed = _CHARACTER_ROOM if settled.unfinished else 0
        else:
            # The token begins reasoning or a marker, where no ending can be forced. There must be room to get past it.
            settled, needed = self._settled(self._reader, self._position), MARKER_ROOM
            needed += len(reader.machine.table.closing) if reader.machine.rules.phase is not Phase.ANSWER else 0
            if not (settled.state and position.state):
                return True
        length, (known_length, known_tokens) = self._outline.shortest_length(settled.state), self._measured
        if needed + MAX_BYTES_OF_A_LENGTH * (1 + length) <= left:
            return True
        if known_length and known_tokens + _LONG_ENDING_MARGIN + max(length - known_length, 0) <= left:
            return True
        if (ending := self._ending(settled)) is None:
            return True
        self._measured = (length, len(ending)) if length > _LONG_ENDING else (0, 0)
        # Without a known ending from here, there is nothing to take the token's place.
        return needed + len(ending) <= left or not self._settled(self._reader, self._position).state

    def _after(self, token: int) -> tuple[TurnReader, Position]:
        if self._next is None or self._next[0] != token:
            reader = self._reader.snapshot()
            parts = [] if reader.skip(token) else reader.feed(token)
            text = "".join(part.symbols for part in parts if isinstance(part, Text) and part.channel == "answer")
            self._next = token, reader, self._moved(self._position, as_bytes(text))
        return self._next[1:]

    def _settled(self, reader: TurnReader, position: Position) -> Position:
        """The position with the text that the reader holds back. Its state is empty if no answer can go on from it."""
        machine = reader.machine
        if machine.rules.phase in THINKING or machine.forced:
            return Position(())
        held = b"".join(self._vocabulary.pieces[token] for token in machine.pending)
        return self._moved(position, held) if held else position

    def _moved(self, position: Position, data: bytes) -> Position:
        if self._outline is None or self._visits_left < 0:
            return Position(())
        before = self._outline.visits
        position = position.after(self._outline, data)
        self._visits_left -= self._outline.visits - before
        return position

    def _ending(self, position: Position, depth: int = 0) -> tuple[int, ...] | None:
        """The tokens of the shortest ending, or of its start that closes `depth`. None if it is not known."""
        if self._outline is None or self._visits_left < 0:
            return None
        missing = position.missing_bytes(self._outline)
        position = self._moved(position, missing) if missing else position
        byte_tokens = [_byte_tokens(self._vocabulary).get(byte, -1) for byte in missing]
        if position.unfinished or not position.state or -1 in byte_tokens:
            return None
        before = self._outline.visits
        text = position.up_to_depth(self._outline.shortest_ending(position.state), depth)
        self._visits_left -= self._outline.visits - before
        encode = _encode if len(text) <= _CACHED_ENDING_CHARS else _encode.__wrapped__
        return (*byte_tokens, *encode(self._vocabulary, text))


@lru_cache(maxsize=4096)
def _encode(vocabulary: Vocabulary, text: str) -> tuple[int, ...]:
    return tokens_of(text, vocabulary)


@lru_cache(maxsize=4)
def _byte_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    return {piece[0]: token for token, piece in enumerate(vocabulary.pieces) if len(piece) == 1}
