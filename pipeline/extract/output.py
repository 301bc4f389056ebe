"""Writes the table: the input's columns, the answers' fields, and then what says how far to trust each row."""

import csv
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .answers import Answer, Answers
from .cells import as_cell, dumps, loads
from .columns import field_name, flattened

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_NOTES = ("_status", "_shortened", "_least_sure", "_confidence", "_error")


def write_table(path: Path, answers: Answers, declared: list[str]) -> None:
    """A kill at any moment leaves the old file or the new."""
    draft, rows = path.with_name(f"{path.name}.tmp"), _rows(answers, declared)
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            if path.suffix.lower() in (".csv", ".tsv"):
                writer = csv.writer(file, "excel-tab" if path.suffix.lower() == ".tsv" else "excel")
                writer.writerow(map(as_cell, header := next(rows)))
                writer.writerows([as_cell(row.get(name)) for name in header] for row in rows)
            else:
                next(rows)
                file.writelines(_one_line(dumps(row)) for row in rows)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _one_line(text: str) -> str:
    """Some readers also end a line at these characters."""
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}) + "\n"


def _rows(answers: Answers, declared: list[str]) -> Iterator[dict[str, Any]]:
    """The first is the header, with no values."""
    fields = dict.fromkeys(declared)
    for _, _, answer in answers.in_order():
        fields |= dict.fromkeys(name for name, value in _fields(answer).items() if value is not None)
    taken = {name.casefold() for name in answers.input_columns}

    def free_name(name: str) -> str:
        while name.casefold() in taken:
            name = f"extracted.{name}"
        taken.add(name.casefold())
        return name

    notes, headings = list(map(free_name, _NOTES)), {name: free_name(name) for name in fields}
    yield dict.fromkeys([*answers.input_columns, *headings.values(), *notes])
    for _, cells, answer in answers.in_order():
        values, (pointer, figure) = _fields(answer), answer.least_sure or (None, None)
        least_sure = None if pointer is None else field_name(pointer)
        said = (answer.status, ", ".join(map(field_name, answer.shortened)) or None, least_sure, figure, answer.error)
        yield (
            cells
            | {heading: values.get(name) for name, heading in headings.items()}
            | dict(zip(notes, said, strict=True))
        )


def _fields(answer: Answer) -> dict[str, Any]:
    return dict(flattened(loads(answer.text))) if answer.text else {}
