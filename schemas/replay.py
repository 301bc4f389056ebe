"""The messages of `control.replay`, by which a tenant with no right on JetStream's API reads what is its own."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from .base import Record, Value

# More than the first line of a page takes for one message, whose id has up to 128 characters.
_INDEX_BYTES = 200


class ReplayQuestion(Value):
    id: str
    """A request's id, or `*` for all of the tenant's."""
    stream: Literal["out", "results", "parts"] | None = None
    """The answer is a `Page` of this stream. Without one, it is the request's `Presence`."""
    after: int | None = 0
    """The stream's sequence after which to read. None asks only where the stream ends."""


class Presence(Record):
    """What the broker has of a request."""

    is_open: bool
    """It waits for admission or still has its log, so more may be stored for it."""
    has_terminal_event: bool
    result_id: str | None = None

    @property
    def exists(self) -> bool:
        return self.is_open or self.has_terminal_event or bool(self.result_id)


class Entry(NamedTuple):
    seq: int
    id: str
    data: bytes


class Page(NamedTuple):
    """One line of JSON that lists the messages, and then their bytes. A page without any says that none is left."""

    after: int
    """Where the next page begins."""
    entries: list[Entry]

    @classmethod
    def of(cls, entries: Iterable[Entry], max_bytes: int) -> Self:
        """As many of the leading entries as fit, and at least one."""
        taken: list[Entry] = []
        for entry in entries:
            if (max_bytes := max_bytes - len(entry.data) - _INDEX_BYTES) < _INDEX_BYTES and taken:
                break
            taken.append(entry)
        return cls(taken[-1].seq, taken)

    def encode(self) -> bytes:
        index = {"v": 1, "after": self.after, "messages": [[seq, id, len(data)] for seq, id, data in self.entries]}
        return b"".join([json.dumps(index).encode(), b"\n", *(entry.data for entry in self.entries)])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        line, _, rest = data.partition(b"\n")
        index, entries, at = json.loads(line), [], 0
        for seq, id, size in index["messages"]:
            entries.append(Entry(seq, id, rest[at : at + size]))
            at += size
        return cls(index["after"], entries)
