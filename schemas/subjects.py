"""The names of a deployment's subjects and streams. Every subject under the prefix is built and parsed here."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .errors import SetupError

StreamKind = Literal[
    "requests", "cancels", "work", "jobs", "timers", "tokens", "out", "results", "parts", "objects", "deployment"
]

NAME_RULE = "1 to 128 of A-Z a-z 0-9 _ -"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_PREFIX = re.compile(r"[a-z0-9_]{1,64}")
_LOGS = ("tokens", "out", "results", "parts")
# What follows the prefix in a stream's subjects, where that is not the stream's kind.
_ROOTS = {"cancels": "cancel", "jobs": "job", "timers": "due", "objects": "object"}
_ROOTS |= {kind: f"log.{kind}" for kind in _LOGS}


def is_name(text: str) -> bool:
    """Whether the text may be a tenant or an id. Nothing else that users write ever enters a subject."""
    return _NAME.fullmatch(text) is not None


def address_of(subject: str) -> tuple[str, str] | None:
    """The tenant and id of `<prefix>.<kind>.<tenant>.<id>`, if both are legal."""
    parts = subject.split(".")
    return (parts[2], parts[3]) if len(parts) == 4 and is_name(parts[2]) and is_name(parts[3]) else None


def tenant_of(subject: str) -> str:
    """The tenant of `<prefix>.<kind>.<tenant>...`, which may be illegal."""
    return subject.split(".")[2]


def last_token_of(subject: str) -> str:
    return subject.rpartition(".")[2]


class WorkAddress(NamedTuple):
    stage: str
    rank: int | None
    """None if a worker of any rank may take the item."""
    priority_class: int
    tenant: str
    worker: str | None = None
    """The worker that is preferred for the item."""


def work_address_of(subject: str) -> WorkAddress | None:
    """The inverse of `Subjects.work` and `Subjects.routed`, or None for a subject that neither can have built."""
    found = re.fullmatch(r"\w+\.work\.(\w+)\.(?:any|(\d+)|to-([^.]+))\.(\d+)\.([^.]+)", subject)
    if found is None:
        return None
    stage, rank, worker, priority_class, tenant = found.groups()
    return WorkAddress(stage, int(rank) if rank else None, int(priority_class), tenant, worker)


@dataclass(frozen=True)
class Subjects:
    prefix: str = "llm"

    def __post_init__(self) -> None:
        if not _PREFIX.fullmatch(self.prefix):
            raise SetupError(f"--prefix must be 1 to 64 of a-z 0-9 _, not {self.prefix!r}")

    def stream(self, kind: StreamKind) -> str:
        return f"{self.prefix}_{kind}".upper()

    def of(self, *tokens: str | int) -> str:
        return ".".join((self.prefix, *map(str, tokens)))

    def stored(self, kind: StreamKind, *tokens: str | int) -> str:
        """A subject that the stream captures. The tokens are a tenant and an id for most streams, or wildcards."""
        return self.of(_ROOTS.get(kind, kind), *tokens)

    def live(self, kind: StreamKind, *tokens: str) -> str:
        """Where the stream republishes what it has stored: whole for a log, and as a notification for a queue."""
        return self.of(kind, *tokens) if kind in _LOGS else self.of("wake", _ROOTS.get(kind, kind), *tokens)

    def notified(self, notification: str) -> str:
        """The stored subject that a queue's notification is about."""
        return notification.replace(".wake.", ".", 1)

    def work(self, stage: str, rank: int | None, priority_class: int, tenant: str) -> str:
        return self.stored("work", stage, "any" if rank is None else rank, priority_class, tenant)

    def routed(self, worker: str, priority_class: int, tenant: str) -> str:
        """Where decode's work waits if it prefers one worker. Release 1's workers pass over these subjects."""
        return self.stored("work", "decode", f"to-{worker}", priority_class, tenant)

    def batches(self, tenant: str) -> str:
        """The tenant's batches that have not ended. Gateways work on them."""
        return self.work("gateway", None, 2, tenant)

    def quarantine_marker(self, run: str, stage: str, step: str) -> str:
        return self.stored("jobs", "trial", run, stage, step)  # Release 1's workers use this subject too.

    def set_aside(self, kind: StreamKind, seq: int) -> str:
        return self.stored("jobs", "~aside", kind, seq)  # No tenant can have that name.

    @property
    def write_probe(self) -> str:
        return self.stored("jobs", "~probe", 0)

    def control(self, *tokens: str) -> str:
        return self.of("control", *tokens)

    def discovery(self, name: str) -> str:
        return self.of("roll", name)  # Release 1's workers and permissions use this subject too.

    def compile_check(self, tenant: str) -> str:
        return self.of("check", "compile", tenant)

    def token_question(self, tenant: str) -> str:
        return self.of("check", "tokens", tenant)
