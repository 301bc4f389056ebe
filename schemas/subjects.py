"""The names of a deployment's subjects and streams."""

import re
from dataclasses import dataclass
from typing import Literal

from .errors import SetupError

StreamKind = Literal["requests", "cancels", "work", "jobs", "timers", "tokens", "out", "results", "parts", "deployment"]

NAME_RULE = "1 to 128 of A-Z a-z 0-9 _ -"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_PREFIX = re.compile(r"[a-z0-9_]{1,64}")


def is_name(text: str) -> bool:
    """Whether the text may be a tenant or an id. Nothing else that users write ever enters a subject."""
    return _NAME.fullmatch(text) is not None


def address_of(subject: str) -> tuple[str, str] | None:
    """The tenant and id of `<prefix>.<kind>.<tenant>.<id>`, if both are legal."""
    parts = subject.split(".")
    return (parts[2], parts[3]) if len(parts) == 4 and is_name(parts[2]) and is_name(parts[3]) else None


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

    def request(self, tenant: str, id: str) -> str:
        return f"{self.prefix}.requests.{tenant}.{id}"

    def cancel(self, tenant: str, id: str) -> str:
        return f"{self.prefix}.cancel.{tenant}.{id}"

    def live(self, log: Literal["tokens", "out", "results"], tenant: str, id: str) -> str:
        return f"{self.prefix}.{log}.{tenant}.{id}"

    def stored(self, log: Literal["tokens", "out", "results"], tenant: str, id: str) -> str:
        return f"{self.prefix}.log.{log}.{tenant}.{id}"

    def job(self, tenant: str, id: str) -> str:
        return f"{self.prefix}.job.{tenant}.{id}"

    def work(self, stage: str, rank: int | None, band: int, tenant: str) -> str:
        return f"{self.prefix}.work.{stage}.{'any' if rank is None else rank}.{band}.{tenant}"

    def result_part(self, tenant: str, id: str) -> str:
        return f"{self.prefix}.log.parts.{tenant}.{id}"
