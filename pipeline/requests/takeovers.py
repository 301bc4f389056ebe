"""Finds in a request's log where it changed decode workers. No I/O."""

from collections import deque

from ...schemas.results import Takeover
from ...schemas.tokens import Claim, LogRecord, Open, Release, Tokens

_MAX_TAKEOVERS = 32


def ms_since(start: float, moment: float) -> float:
    """The two times come from different machines' clocks, so the result is kept from falling below zero."""
    return round(max(1000 * (moment - start), 0), 1)


class Takeovers:
    """Give it every record, in order."""

    def __init__(self) -> None:
        self.found: deque[Takeover] = deque(maxlen=_MAX_TAKEOVERS)
        self._received_at, self._tokens = 0.0, 0
        self._cause: str | None = None

    def read(self, record: LogRecord) -> None:
        match record:
            case Tokens():
                self._tokens += len(record.ids)
            case Open():
                self._received_at = record.ticket.received_at
            case Release():
                self._cause = "handover"
            case Claim():
                if self._cause:
                    at_ms = record.at and ms_since(self._received_at, record.at)
                    self.found.append(Takeover(cause=self._cause, after_tokens=self._tokens, at_ms=at_ms))
                self._cause = "death"
