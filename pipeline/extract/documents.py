"""Reads the rows of a CSV file, a JSONL file or a folder, each with its document."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ...schemas.errors import SetupError
from ..batch.splitting import pieces_of
from .cells import dumps, loads
from .header import find_header, likely_columns, plain

USUAL_COLUMNS = ("text", "document", "content", "body", "message")
_HEADER_WITHIN_LINES = 100
_MAX_CELL_CHARS = 2**26
_MAX_FILE_BYTES = 4 * 2**20
_SYSTEM_FILES = ("Thumbs.db", "desktop.ini", "__MACOSX")
_OWN_ENDING = re.compile(r"\.(state|state-wal|tmp)$")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


class Row(NamedTuple):
    place: str
    """Where it is in the input, for a message."""
    cells: dict[str, Any]
    document: str = ""
    problem: str | None = None


def rows_in(path: Path, column: str | None, encoding: str, *, leave_out: Path) -> Iterator[Row]:
    """Raises `SetupError` for a fault of the whole input. `leave_out` is the output, which may lie in the folder."""
    if path.is_dir():
        yield from _files(path, encoding, leave_out)
        return
    if path.suffix.lower() in _SPREADSHEETS:
        raise SetupError(f"{path} is a spreadsheet; save it as CSV")
    names = (plain(column),) if column else USUAL_COLUMNS
    try:
        with path.open(encoding=encoding) as file:
            head = [line.lstrip("\ufeff") for line in islice(file, _HEADER_WITHIN_LINES)]
            start = "".join(head).lstrip()
            if "\0" in start[:100]:
                raise UnicodeError
            is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'(\[\s*)?\{\s*"', start)
            yield from (_objects if is_json else _table)(path, head, file, names)
    except UnicodeError:
        advice = "save it as UTF-8, or give --encoding, such as cp1252 or utf-16"
        raise SetupError(f"{path} is not {encoding.removesuffix('-sig')} text; {advice}") from None


def _document_column(path: Path, columns: Iterable[str], names: tuple[str, ...]) -> str | None:
    found = [each for each in columns if plain(each) in names]
    if len(found) > 1:
        advice = "rename one" if plain(found[0]) == plain(found[1]) else "choose one with --column"
        raise SetupError(f"the documents in {path} could be under {found[0]!r} or {found[1]!r}; {advice}")
    return found[0] if found else None


def _no_column(path: Path, names: tuple[str, ...], columns: Iterable[str]) -> SetupError:
    listed = ", ".join(repr(each.strip()[:40]) for each in islice(columns, 12))
    return SetupError(f"no header of {path} clearly has {' or '.join(names)}; give --column. It has {listed}")


def _is_fence(line: str) -> bool:
    """Text that was copied from a chat has such a line before and after it."""
    return bool(re.fullmatch(r"```\w*", line.strip()))


def _objects(path: Path, head: list[str], file: TextIO, names: tuple[str, ...]) -> Iterator[Row]:
    first_keys: list[str] = []
    usual: str | None = None
    for piece in pieces_of(chain(head, iter(partial(file.read, 2**16), ""))):
        if _is_fence(piece.text or ""):
            continue
        place, cells = f"line {piece.line}", None
        with suppress(ValueError, RecursionError):
            dumps(parsed := loads(piece.text or ""))  # A row must also be shallow enough to be written again.
            cells = parsed
        if not isinstance(cells, dict):
            yield Row(
                place,
                {},
                problem="It is too long." if piece.text is None else "It is no JSON object, or nests too deeply.",
            )
            continue
        if usual not in cells:  # A later row that also has a second such key keeps to the first row's.
            usual = _document_column(path, cells, names) or usual
        first_keys, column = first_keys or list(cells), usual if usual in cells else None
        if column and isinstance(cells[column], str):
            yield Row(place, cells, cells[column].replace("\r\n", "\n"))
        else:
            yield Row(place, cells, problem=f"It has no text under {column or names[0]}.")
    if first_keys and usual is None:
        raise _no_column(path, names, first_keys)


def _table(path: Path, head: list[str], file: TextIO, names: tuple[str, ...]) -> Iterator[Row]:
    if not "".join(head).strip():
        return
    csv.field_size_limit(_MAX_CELL_CHARS)
    if (found := find_header(head, names, is_named=names is not USUAL_COLUMNS)) is None:
        raise _no_column(path, names, likely_columns(head))
    skipped, delimiter = found.line, found.delimiter
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": found.is_spaced}
    reader, line = csv.reader(chain(head[skipped:], file), strict=True, **options), skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        while not header[-1]:
            header.pop()
        if (column := _document_column(path, header, names)) is None:
            raise _no_column(path, names, header)
        header = _distinct(header)
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip(" \t\n\xa0\x1a") for cell in cells) and not (len(cells) == 1 and _is_fence(cells[0])):
                row = dict(zip(header, chain(cells, [""] * len(header)), strict=False))
                yield Row(f"line {line}", row, row[column], _misfit(cells, header, column, delimiter))
            line = skipped + reader.line_num + 1
    except csv.Error:
        cause = "has a quote that is not closed, or not doubled inside a quoted cell"
        raise SetupError(f"the row that begins on line {line} of {path} {cause}") from None


def _misfit(cells: list[str], header: list[str], column: str, delimiter: str) -> str | None:
    if any(map(str.strip, cells[len(header) :])):
        return f"It has more cells than the header has names. A cell with {delimiter!r} must begin with a quote."
    if len(cells) <= header.index(column):
        return f"It ends before {column}. If it goes on from the row above, that row's cell must be in quotes."
    return None


def _distinct(header: list[str]) -> list[str]:
    names: list[str] = []
    for name in header:
        numbered = chain([name], (f"{name} ({count})" for count in range(2, len(header) + 2)))
        names.append(next(each for each in numbered if each not in names))
    return names


def _files(folder: Path, encoding: str, leave_out: Path) -> Iterator[Row]:
    for path in sorted(folder.iterdir()):
        is_ours = path.parent.resolve() == leave_out.parent and _OWN_ENDING.sub("", path.name) == leave_out.name
        if path.name.startswith(".") or path.name in _SYSTEM_FILES or is_ours:
            continue
        if path.is_dir() and not path.is_symlink():
            for row in _files(path, encoding, leave_out):
                yield row._replace(place=f"{path.name}/{row.place}", cells={"file": f"{path.name}/{row.place}"})
        elif path.is_file():
            yield _file(path, encoding)
        else:
            yield Row(path.name, {"file": path.name}, problem="It is no file. A link to a folder is not followed.")


def _file(path: Path, encoding: str) -> Row:
    row = partial(Row, path.name, {"file": path.name})
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            return row(problem="It is far longer than a model's context.")
        if "\0" not in (text := path.read_text(encoding)):
            return row(text.strip())
    except OSError as error:
        return row(problem=f"It cannot be read: {error.strerror}.")
    except UnicodeError:
        pass
    return row(problem=f"It is not {encoding.removesuffix('-sig')} text. Give --encoding if it is text.")
