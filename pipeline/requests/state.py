"""A request's life as a state machine, with no I/O: who may append which record to its log, and in which state.

Invariant: a log has at most one `end` record, nothing follows it, and only the owner of the latest claim adds tokens.
The state is a function of the log's last record, and every append is a compare-and-set on that record's sequence
(`RequestLog.append`). So a writer whose view is stale always loses, sees the new last record, and asks the table again.

Any stage may end a request, and the first `end` decides how. `owes_terminal_event` says who then tells subscribers.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple, get_args

from ...schemas.errors import Stage
from ...schemas.tokens import Claim, Cleared, EarlyCancel, End, LogRecord, Open, ReasoningEnded, Release, Tokens


class LogStatus(Enum):
    EMPTY = auto()  # There is no log: not yet, or it was purged or has aged out.
    CANCELLED_EARLY = auto()  # A cancel arrived before the request.
    OPEN = auto()  # In admission or compile, or queued for decode.
    CLAIMED = auto()  # A decode worker owns it, or did until it crashed.
    RELEASED = auto()  # Its owner gave it back, and it is queued again.
    ENDED = auto()
    OTHER_RUN = auto()  # The log belongs to another request with the same id.


# A decode worker that has read the whole log is a `claimant`, and becomes the `owner` when its claim is stored. Either
# is `fenced` once someone else has appended. No row names `fenced`, so that writer never appends again.
Writer = Literal[Stage, "reaper", "claimant", "owner", "fenced"]
_LIVE = {LogStatus.OPEN, LogStatus.CLAIMED, LogStatus.RELEASED}


class LogTransition(NamedTuple):
    allowed_in: set[LogStatus]
    writers: set[Writer]
    leads_to: LogStatus


TRANSITIONS = {
    "early_cancel": LogTransition({LogStatus.EMPTY}, {"reaper"}, LogStatus.CANCELLED_EARLY),
    "open": LogTransition({LogStatus.EMPTY, LogStatus.CANCELLED_EARLY}, {"admission"}, LogStatus.OPEN),
    "claim": LogTransition(_LIVE, {"claimant"}, LogStatus.CLAIMED),  # From CLAIMED, this is a takeover.
    "tokens": LogTransition({LogStatus.CLAIMED}, {"owner"}, LogStatus.CLAIMED),
    "reasoning_end": LogTransition({LogStatus.CLAIMED}, {"owner"}, LogStatus.CLAIMED),
    "cleared": LogTransition({LogStatus.CLAIMED}, {"owner"}, LogStatus.CLAIMED),
    "release": LogTransition({LogStatus.CLAIMED}, {"owner"}, LogStatus.RELEASED),
    # The `end` record has a row for each reason. A timeout is an error.
    "stop": LogTransition({LogStatus.CLAIMED}, {"owner"}, LogStatus.ENDED),
    "length": LogTransition({LogStatus.CLAIMED}, {"owner"}, LogStatus.ENDED),
    "cancelled": LogTransition(_LIVE, {"admission", "reaper"}, LogStatus.ENDED),
    "error": LogTransition(_LIVE, {*get_args(Stage), "reaper", "owner"}, LogStatus.ENDED),
}

# A batch crashes together, so a crash in a batch only leads to quarantine. One crash alone may still be bad luck.
CRASHES_TO_QUARANTINE = 2
CRASHES_ALONE_TO_POISON = 2


class RequestState:
    """One writer's view of one run's log. It starts empty."""

    def __init__(self, run: str, writer: Writer) -> None:
        self.run, self.writer, self.status = run, writer, LogStatus.EMPTY
        self.seq = 0
        """The sequence of the last record seen, which the next append must follow."""
        self.written_bytes = 0
        self.opening: Open | None = None
        self.end: End | None = None
        # The rest is right only for a writer that has seen every record.
        self.last_claim: Claim | None = None
        self.closed_at: int | None = None
        """Where the tokens that close the answer early begin."""
        self.reasoning_ends = self.crashes = self.crashes_alone = self.tokens = 0
        self.is_damaged = False
        """Whether the broker has lost or repeated some of the tokens."""

    @property
    def is_live(self) -> bool:
        return self.status in _LIVE

    @property
    def has_log(self) -> bool:
        return self.is_live or self.status is LogStatus.ENDED

    @property
    def owes_terminal_event(self) -> bool:
        """Detokenize writes it after the text. A request that was never claimed has no text, so any writer may."""
        return self.end is not None and (self.writer == "detokenize" or not self.end.decoded)

    def prepare(self, record: LogRecord) -> LogRecord | None:
        """The record with the fields that depend on the state filled in, or None if the table forbids it."""
        transition = _transition_of(record)
        if self.status not in transition.allowed_in or self.writer not in transition.writers:
            return None
        if isinstance(record, Tokens):
            return record.model_copy(update={"start": self.tokens})
        if isinstance(record, End):
            tokens = self.tokens if self.writer == "owner" else None
            return record.model_copy(update={"decoded": self.status is not LogStatus.OPEN, "tokens": tokens})
        if isinstance(record, Open) and self.status is LogStatus.CANCELLED_EARLY:
            return record.model_copy(update={"cancelled": True})
        return record

    def apply(self, record: LogRecord, seq: int, *, own: bool = False) -> None:
        """Advance by the log's next record. `own` says that this writer appended it."""
        self.seq = seq
        if record.run != self.run and not isinstance(record, EarlyCancel):
            self.status = LogStatus.OTHER_RUN
            return
        self.status = _transition_of(record).leads_to
        match record:
            case Open():
                self.opening = record
            case Claim():  # Counted as a crash until a release follows it.
                self.last_claim, self.writer = record, "owner" if own else self.writer
                self.crashes += 1
                self.crashes_alone += record.alone
            case Release():
                self.crashes -= 1
                if self.crashes_alone and self.last_claim and self.last_claim.alone:
                    self.crashes_alone -= 1
            case Cleared():  # Only the current claim still counts.
                self.crashes, self.crashes_alone = 1, 0
            case ReasoningEnded():
                self.reasoning_ends += 1
            case Tokens():
                self.is_damaged |= record.start not in (None, self.tokens)
                self.tokens += len(record.ids)
            case End():
                self.is_damaged |= record.tokens not in (None, self.tokens)
                self.end = record

    def skip_to(self, last: LogRecord | None, seq: int) -> None:
        """Jump to the log's last record without seeing those between, as after a lost compare-and-set."""
        if self.writer in ("claimant", "owner"):
            self.writer = "fenced"
        self.status, self.seq = LogStatus.EMPTY, seq
        if last:
            self.apply(last, seq)


def _transition_of(record: LogRecord) -> LogTransition:
    return TRANSITIONS[record.reason if isinstance(record, End) else record.type]
