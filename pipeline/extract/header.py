"""Finds a table's header and delimiter, by the name of the documents' column. No I/O."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, and so may have commas without quotes.
_NO_DELIMITER = "\x1f"


class Record(NamedTuple):
    line: int
    """How many lines come before it."""
    cells: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in a sentence."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_header(lines: list[str], names: Collection[str], *, is_named: bool) -> Record | None:
    """The widest record that has one of the names and stands below titles only. None if there is none, or two.

    Unless the user has named the column, its usual names may also be a cell's text, or a title's.
    """
    found = []
    for delimiter in _DELIMITERS:
        records = list(_records(lines, delimiter))
        for at, record in enumerate(records):
            if not (own := _names_in(record, names)):
                continue
            if not is_named and at and _is_row_of(records[at - 1], record):
                continue
            if not is_named and any(
                _is_row_of(record, below) and _names_in(below, names) - own for below in records[at + 1 : at + 2]
            ):
                return None
            found.append(record if len(record.cells) > 1 else record._replace(delimiter=_NO_DELIMITER))
            if record.width > 1:
                break
    return max(found, key=lambda record: (record.width > 1, -record.line, len(record.cells)), default=None)


def likely_columns(lines: list[str]) -> list[str]:
    """For a message: the cells of the first record that has several, or else of the first."""
    records = [record for delimiter in _DELIMITERS for record in _records(lines, delimiter) if record.width]
    best = max(records, key=lambda record: (record.width > 1, -record.line, record.width), default=None)
    return [cell for cell in best.cells if cell] if best else []


def _records(lines: list[str], delimiter: str) -> Iterator[Record]:
    reader, line = csv.reader(lines, delimiter=delimiter), 0
    with suppress(csv.Error):
        for cells in reader:
            yield Record(line, cells, delimiter)
            line = reader.line_num


def _names_in(record: Record, names: Collection[str]) -> set[str]:
    return {name for cell in record.cells if (name := plain(cell).strip('"')) in names}


def _is_row_of(upper: Record, lower: Record) -> bool:
    """Whether two neighbours belong to one table, so that the upper one is no title."""
    return upper.width >= max(lower.width, 2) and (lower.is_spaced or not upper.is_spaced)
