"""A batch's entries and how each has ended, in a temporary database so that memory does not grow with the file."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .entries import Entry, kind_of_answer, output_line

_SCHEMA = """
    CREATE TABLE entries (
        number INTEGER PRIMARY KEY, key TEXT UNIQUE, line INTEGER, custom_id TEXT UNIQUE, endpoint TEXT, body BLOB
    );
    CREATE TABLE outcomes (number INTEGER PRIMARY KEY, failed INTEGER, output BLOB);
    CREATE TABLE retries (number INTEGER PRIMARY KEY);
"""
_NEXT_PENDING = """
    SELECT number, line, custom_id, endpoint, body, number IN retries FROM entries
    WHERE number > ? AND number NOT IN (SELECT number FROM outcomes) ORDER BY number LIMIT 1
"""


class Pending(NamedTuple):
    number: int
    entry: Entry
    failed_before: bool


class EntryTable:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # The empty name makes a file that vanishes with the process.
        self._database.executescript(_SCHEMA)
        self.total = 0
        self.counts: Counter[str] = Counter()
        """The finished entries that are whole, shortened, cut and failed."""

    @property
    def answered(self) -> int:
        return self.counts.total() - self.counts["failed"]

    def close(self) -> None:
        self._database.close()

    def load(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.total += 1
            if first := self._one("SELECT line FROM entries WHERE custom_id = ?", json.dumps(entry.custom_id)):
                entry = entry.as_repeat_of(first[0])
            custom_id = None if entry.custom_id is None else json.dumps(entry.custom_id)
            row = (self.total, None if entry.problem else entry.key, entry.line, custom_id, entry.endpoint, entry.body)
            self._database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", row)
            if entry.problem:
                self.finish(self.total, entry.failed(entry.problem), failed=True)

    def reuse(self, earlier: dict[str, object]) -> bool:
        """Record a line of an earlier run's output. Returns whether it belongs to one of these entries."""
        found = self._one("SELECT number, line FROM entries WHERE key = ?", str(earlier["id"]))
        if found is None:
            return False
        (number, line), error = found, earlier.get("error")
        if not isinstance(error, dict):
            self.finish(number, output_line(earlier), failed=False)
        elif error.get("retryable"):
            self._database.execute("INSERT OR IGNORE INTO retries VALUES (?)", (number,))
        else:
            self.finish(number, output_line(earlier | {"error": error | {"line": line}}), failed=True)
        return True

    def finish(self, number: int, output: bytes, *, failed: bool) -> None:
        if self._database.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?)", (number, failed, output)).rowcount:
            self.counts["failed" if failed else kind_of_answer(output)] += 1

    def pending(self) -> Iterator[Pending]:
        number = 0
        while row := self._database.execute(_NEXT_PENDING, (number,)).fetchone():
            number, line, custom_id, endpoint, body, failed_before = row
            yield Pending(number, Entry(line, json.loads(custom_id), endpoint, body), bool(failed_before))

    def outputs(self) -> Iterator[bytes]:
        """The output lines of the finished entries, in the input's order."""
        return (output for (output,) in self._database.execute("SELECT output FROM outcomes ORDER BY number"))

    def first_error(self) -> dict[str, object] | None:
        row = self._database.execute("SELECT output FROM outcomes WHERE failed ORDER BY number LIMIT 1").fetchone()
        return dict(json.loads(row[0])["error"]) if row else None

    def _one(self, query: str, value: str) -> tuple[int, ...] | None:
        row: tuple[int, ...] | None = self._database.execute(query, (value,)).fetchone()
        return row
