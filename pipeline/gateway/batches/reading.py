"""Reads a batch's input file from the broker, with the same rules as `headrace batch` has for a file on disk."""

import hashlib
import io
import json
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from itertools import islice
from typing import Any, BinaryIO, TypeVar

import anyio

from ....schemas.objects import StoredFile
from ...api.openai.objects import MAX_BATCH_LINES
from ...batch.entries import Entry, entries_in
from ...batch.splitting import pieces_of
from ...config.text_files import chunks_of
from ..store import ObjectStore

T = TypeVar("T")


class _Parts(io.RawIOBase):
    """For a worker thread. It fetches each part through the event loop."""

    def __init__(self, parts: AsyncGenerator[bytes]) -> None:
        self._parts, self._rest = parts, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(anyio.from_thread.run(self._next_part))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    async def _next_part(self) -> bytes:
        return await anext(self._parts, b"")


class InputFile:
    """Its methods raise `Vanished` if the file goes."""

    def __init__(self, store: ObjectStore, tenant: str, file: StoredFile) -> None:
        self._store, self._tenant, self._file = store, tenant, file

    async def count_lines(self) -> int:
        """It stops one past the limit."""

        def count(file: BinaryIO) -> Iterator[int]:
            yield sum(1 for _ in islice(pieces_of(chunks_of(file)), MAX_BATCH_LINES + 1))

        async with aclosing(self._read(count)) as counts:
            return await anext(counts)

    def entries(self) -> AsyncGenerator[Entry]:
        return self._read(_marking_repeats)

    async def _read(self, parse: Callable[[BinaryIO], Iterator[T]]) -> AsyncGenerator[T]:
        async with aclosing(self._store.content(self._tenant, self._file.id, self._file.parts)) as parts:
            items = parse(io.BufferedReader(_Parts(parts)))
            while (item := await anyio.to_thread.run_sync(lambda: next(items, None))) is not None:
                yield item


def _marking_repeats(file: BinaryIO) -> Iterator[Entry]:
    first_lines: dict[bytes, int] = {}
    for entry in entries_in(file):
        name = hashlib.sha256(json.dumps(entry.custom_id).encode()).digest()[:16]
        if entry.custom_id is not None and name in first_lines:
            yield entry.as_repeat_of(first_lines[name])
        else:
            first_lines[name] = entry.line
            yield entry
