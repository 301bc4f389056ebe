"""What a request's `tokens` log says to a worker that is about to claim it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...schemas.tokens import Claim, Cleared, End, LogRecord, ReasoningEnded, Release, Tokens

# A batch dies together, so a death in company only raises suspicion. One death alone may still be bad luck.
DEATHS_TO_SUSPECT = 2
LONE_DEATHS_TO_CONDEMN = 2


@dataclass
class History:
    tokens: list[int] = field(default_factory=list)
    transitions: int = 0
    """How many ends of reasoning have their public record."""
    last_claim: Claim | None = None
    abandoned: bool = False
    """Whether the last claim was never released."""
    deaths: int = 0
    lone_deaths: int = 0
    end: End | None = None

    @property
    def suspect(self) -> bool:
        return self.deaths >= DEATHS_TO_SUSPECT

    @property
    def condemned(self) -> bool:
        return self.lone_deaths >= LONE_DEATHS_TO_CONDEMN


def read_history(records: Iterable[LogRecord]) -> History:
    history = History()
    alone = False
    for record in records:
        match record:
            case Claim():
                # Counted as a death until a release takes it back.
                history.last_claim, history.abandoned, alone = record, True, record.alone
                history.deaths += 1
                history.lone_deaths += alone
            case Release():
                history.abandoned = False
                history.deaths -= 1
                history.lone_deaths -= alone
            case Cleared():
                history.deaths, history.lone_deaths, alone = 1, 0, False
            case Tokens():
                history.tokens += record.ids
            case ReasoningEnded():
                history.transitions += 1
            case End():
                history.end = record
    return history
