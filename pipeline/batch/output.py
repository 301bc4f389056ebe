"""The output file, which is also the record of what is finished, and the small state file beside it."""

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
from .plan import Plan

_LINE_START = output_line({"id": KEY_PREFIX}).removesuffix(b'"}\n')


class State(Record):
    """Kept while a batch is unfinished, so that the next run finds the requests that this one left in the cluster."""

    secret: str
    """In every request's id. Being random, it is shared with no other batch."""
    runs: int


class Output:
    def __init__(self, path: Path, plan: Plan, state: State) -> None:
        self.state = state
        self.set_aside = 0
        self.aside_path = _beside(path, ".unmatched")
        self._path, self._plan = path, plan

    def take_over(self) -> None:
        """Keep the earlier lines that still stand. Replies to what is no longer asked were paid for, so they move."""
        with ExitStack() as files:
            aside = None
            for earlier in _lines_of(self._path):
                if not self._plan.adopt(earlier) and not earlier.get("error"):
                    aside = aside or files.enter_context(self.aside_path.open("ab"))
                    aside.write(output_line(earlier))
                    self.set_aside += 1
        self.rewrite()

    def rewrite(self) -> None:
        """All that is finished, in the input's order. A kill at any moment leaves the old file or the new."""
        draft = _beside(self._path, f".{self.state.secret[:8]}.tmp")
        try:
            with draft.open("wb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(self._path, draft)
                file.writelines(self._plan.outputs())
                _sync(file)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def add(self, number: int, line: bytes, *, failed: bool) -> None:
        with self._path.open("ab") as file:
            file.write(line)
        self._plan.finish(number, line, failed=failed)


@contextmanager
def open_output(path: Path, plan: Plan) -> Iterator[Output]:
    """Leaving without an exception says that the batch is complete."""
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
            output = Output(path, plan, _next_state(saved, state_path, resumed=path.exists()))
            output.take_over()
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
    # Whoever deleted the output wants new answers.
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
