"""What passes between the leader and a follower. A step is an array of integers, with only the pages that are new."""

from collections.abc import Sequence

import numpy as np

from ...batch import Row
from ..packing import TableTracker

# A follower's messages begin with one of these. The rest is UTF-8 text.
STEPPED, WARNING, REFUSED = b"s", b"w", b"r"

_HEADER = 6


class StepWriter:
    def __init__(self, most_rows: int) -> None:
        self._tracker = TableTracker(most_rows)

    def write(self, rows: Sequence[Row]) -> bytes:
        numbers: list[int] = []
        with self._tracker.advance(rows) as growths:
            for row, (table_id, known, needed) in zip(rows, growths, strict=True):
                pages = row.pages[known:needed]
                numbers += (table_id, known, len(pages), len(row.tokens), row.start, row.outputs, *pages, *row.tokens)
        return np.array(numbers, np.int64).tobytes()


class StepReader:
    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}

    def read(self, message: bytes) -> list[Row]:
        numbers: list[int] = np.frombuffer(message, np.int64).tolist()
        rows, at = [], 0
        while at < len(numbers):
            table_id, known, page_count, token_count, start, outputs = numbers[at : at + _HEADER]
            tokens_at = at + _HEADER + page_count
            if not known:
                self._tables[table_id] = []  # A new list, as a table that is the same object may only grow.
            self._tables[table_id] += numbers[at + _HEADER : tokens_at]
            at = tokens_at + token_count
            rows.append(Row(numbers[tokens_at:at], start, self._tables[table_id], outputs))
        return rows
