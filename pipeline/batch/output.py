"""The output file, which is also the record of what is finished, and the small state file beside it.

A lock on the state file keeps a second run out. A kill leaves at worst a cut last line, which the next run skips.
"""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from ...schemas.base import Record
from ...schemas.errors import SetupError
from .entries import KEY_PREFIX, output_line
from .table import EntryTable

_LINE_START = output_line({"id": KEY_PREFIX}).removesuffix(b'"}\n')


class State(Record):
    """Kept while a batch is unfinished, so that the next run finds the requests that this one left in the cluster."""

    secret: str
    """A random value that is hashed into every request's id, so that no two batches share an id."""
    runs: int


class OutputFile:
    def __init__(self, path: Path, table: EntryTable, state: State) -> None:
        self.state = state
        self.unmatched = 0
        self.unmatched_path = _beside(path, ".unmatched")
        self._path, self._table = path, table

    def resume(self) -> None:
        """Keep an earlier run's lines. Replies that match no entry are moved to another file, never deleted."""
        with ExitStack() as files:
            unmatched_file = None
            for earlier in _lines_of(self._path):
                if not self._table.reuse(earlier) and not earlier.get("error"):
                    unmatched_file = unmatched_file or files.enter_context(self.unmatched_path.open("ab"))
                    unmatched_file.write(output_line(earlier))
                    self.unmatched += 1
        self.rewrite()

    def rewrite(self) -> None:
        """Write the finished lines in the input's order. A kill at any moment leaves the old file or the new."""
        draft = _beside(self._path, f".{self.state.secret[:8]}.tmp")
        try:
            with draft.open("wb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(self._path, draft)
                file.writelines(self._table.outputs())
                _sync(file)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def add(self, number: int, line: bytes, *, failed: bool) -> None:
        with self._path.open("ab") as file:
            file.write(line)
        self._table.finish(number, line, failed=failed)


@contextmanager
def open_output(path: Path, table: EntryTable) -> Iterator[OutputFile]:
    """Leaving the block without an exception marks the batch as complete, and deletes the state file."""
    if path.exists() and not path.is_file():
        raise SetupError(f"the output must be a regular file, so that a second run can go on from it; {path} is not")
    path = path.resolve()
    state_path = _beside(path, ".state")
    with state_path.open("a+b") as state_file:
        try:
            fcntl.flock(state_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another `headrace batch` is writing {path}") from None
        state_file.seek(0)
        saved = state_file.read()
        try:
            output = OutputFile(path, table, _next_state(saved, state_path, resumed=path.exists()))
            output.resume()
        except BaseException:
            if not saved:
                state_path.unlink()
            raise
        state_file.truncate(0)
        state_file.write(output.state.encode())
        _sync(state_file)
        yield output
        output.rewrite()
        state_path.unlink()


def _next_state(saved: bytes, path: Path, *, resumed: bool) -> State:
    try:
        last = State.model_validate_json(saved) if saved else None
    except ValidationError:
        raise SetupError(f"{path} is not a batch's state file; move it away, or choose another output") from None
    # If the output was deleted, the user wants new answers, so the ids must be new too.
    if last and resumed:
        return State(secret=last.secret, runs=last.runs + 1)
    return State(secret=secrets.token_hex(16), runs=1)


def _lines_of(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not (line := line.strip(b"\0 \t\r\n")):
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError):
                if _LINE_START.startswith(line[: len(_LINE_START)]):
                    continue  # Cut short by a kill.
                fields = None
            if not (isinstance(fields, dict) and str(fields.get("id")).startswith(KEY_PREFIX)):
                raise SetupError(f"line {number} of {path} is not from `headrace batch`; choose another output")
            yield fields


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
