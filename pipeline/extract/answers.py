"""A run's rows and answers, on disk so that memory does not grow with the input.

The answers are in a file beside the output, by a hash of their request. So a second run goes on from them, even if rows
were added or moved. The rows are in a temporary database, and are read again by each run.
"""

import hashlib
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from ...schemas.base import Record
from ...schemas.errors import SetupError
from .cells import dumps, loads
from .documents import Row

Status = Literal["whole", "shortened", "cut", "failed"]

_FORMAT = 1
_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = FILE;
    CREATE TABLE IF NOT EXISTS runs (v INTEGER, secret TEXT);
    CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, status TEXT, retryable INTEGER, answer BLOB);
    CREATE TEMP TABLE rows (number INTEGER PRIMARY KEY, place BLOB, cells BLOB, key TEXT);
    CREATE INDEX temp.rows_by_key ON rows (key);
    CREATE TEMP TABLE documents (number INTEGER PRIMARY KEY, key TEXT UNIQUE, document BLOB);
    DELETE FROM answers WHERE retryable;
"""
_NEXT_PENDING = """
    SELECT number, key, document FROM documents
    WHERE number > ? AND key NOT IN (SELECT key FROM answers) ORDER BY number LIMIT 1
"""


class Answer(Record):
    status: Status
    text: str = ""
    shortened: tuple[str, ...] = ()
    least_sure: tuple[str, float] | None = None
    error: str | None = None
    retryable: bool = False


class Answers:
    def __init__(self, path: Path) -> None:
        """Raises `SetupError`."""
        self.path, self.total = path, 0
        self.counts: Counter[str] = Counter()
        self.input_columns: dict[str, None] = {}
        try:
            self._database = sqlite3.connect(path, timeout=0)
            self._database.executescript(_SCHEMA)
            runs = self._database.execute("SELECT v, secret FROM runs").fetchall()
            if runs and runs[0][0] > _FORMAT:
                raise SetupError(f"a newer Headrace wrote {path}; upgrade, or delete it to start again")
            self.secret: str = runs[0][1] if runs else secrets.token_hex(16)
            """A random value that is hashed into every request's id, so that no two extractions share an id."""
            self.run = len(runs) + 1
            with self._database:
                self._database.execute("INSERT INTO runs VALUES (?, ?)", (_FORMAT, self.secret))
        except sqlite3.DatabaseError as error:
            causes = {"SQLITE_BUSY": "another `headrace extract` uses it", "SQLITE_NOTADB": "it is another program's"}
            cause = causes.get(error.sqlite_errorname, "check that its folder exists and has room")
            raise SetupError(f"cannot keep the answers in {path}: {cause}") from None

    def close(self, *, keep: bool) -> None:
        self._database.close()
        if not keep:
            self.path.unlink()

    def load(self, rows: Iterable[Row], request: bytes) -> None:
        """`request` is all that decides an answer, beside the document."""
        execute, asked = self._database.execute, hashlib.sha256(request).digest()
        with self._database:
            for row in rows:
                self.total += 1
                self.input_columns |= dict.fromkeys(row.cells)
                problem = row.problem or (None if row.document.strip() else "The document is empty.")
                document = _bytes(row.document.strip())
                key = problem or hashlib.sha256(asked + document).hexdigest()[:32]
                execute(
                    "INSERT INTO rows VALUES (?, ?, ?, ?)",
                    (self.total, _bytes(row.place), _bytes(dumps(row.cells)), key),
                )
                if problem:
                    self._insert(key, Answer(status="failed", error=problem))
                else:
                    execute("INSERT OR IGNORE INTO documents VALUES (?, ?, ?)", (self.total, key, document))
        self.counts.update(dict(execute("SELECT status, count(*) FROM rows JOIN answers USING (key) GROUP BY status")))

    def pending(self) -> Iterator[tuple[str, str]]:
        """Each document that has no answer yet, once, with its key."""
        number = 0
        while row := self._database.execute(_NEXT_PENDING, (number,)).fetchone():
            number = row[0]
            yield row[1], _text(row[2])

    def add(self, key: str, answer: Answer) -> None:
        with self._database:
            self._insert(key, answer)
        self.counts[answer.status] += self._database.execute(
            "SELECT count(*) FROM rows WHERE key = ?", (key,)
        ).fetchone()[0]

    def in_order(self) -> Iterator[tuple[str, dict[str, Any], Answer]]:
        """Each row's place, its cells and its answer."""
        query = "SELECT place, cells, answer FROM rows JOIN answers USING (key) ORDER BY number"
        for place, cells, answer in self._database.execute(query):
            yield _text(place), loads(_text(cells)), Answer.model_validate_json(answer)

    def has_retryable(self) -> bool:
        return self._database.execute("SELECT 1 FROM answers WHERE retryable LIMIT 1").fetchone() is not None

    def _insert(self, key: str, answer: Answer) -> None:
        row = key, answer.status, answer.retryable, answer.encode()
        self._database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", row)


def _bytes(text: str) -> bytes:
    """A JSON escape or a file's name can hold half of a surrogate pair, which SQLite does not take as text."""
    return text.encode(errors="surrogatepass")


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
