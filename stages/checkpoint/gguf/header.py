"""Parses a GGUF header from a stream of bytes. Every size is checked against the file before it is used.

Strings and arrays are stepped over and only their places are kept, so a vocabulary costs no memory until it is read.
"""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from .faults import Fault, cut_short, damaged, quoted, unsupported

NUMBER_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
LENGTH = struct.Struct("<Q")

# Real headers stay under 20 MB, with a few dozen keys and a few thousand tensors.
_MAX_HEADER_BYTES = 128 * 2**20
_MAX_ENTRIES = 2**16
_MAX_ITEMS = 2**21
_MAX_NAME_BYTES = 2**16
_MAX_RANK = 4
_READ_BYTES = 2**16
_DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True, slots=True)
class Span:
    """Where a string or an array lies in the file."""

    kind: GGUFValueType
    count: int | None
    """None for a lone string."""
    start: int
    stop: int


Field = bool | int | float | Span


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """A tensor as the header lists it."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    offset: int
    """In bytes from `Header.data_start`."""
    nbytes: int


@dataclass(frozen=True)
class Header:
    fields: Mapping[str, Field]
    entries: tuple[TensorEntry, ...]
    data_start: int


def parse_header(read: Callable[[int], bytes], file_size: int) -> Header:
    """`read(n)` returns up to n further bytes of the file, and none at its end. Raises `Fault`."""
    cursor = _Cursor(read, file_size)
    _check_preamble(cursor.take(min(8, file_size)))
    tensor_count, key_count = cursor.count("tensors", _MAX_ENTRIES), cursor.count("keys", _MAX_ENTRIES)
    fields: dict[str, Field] = {}
    for _ in range(key_count):
        if (key := cursor.name()) in fields:
            raise damaged(f"it has the key {quoted(key)} twice")
        fields[key] = _read_field(cursor, key)
    entries = tuple(_read_entry(cursor) for _ in range(tensor_count))
    alignment = fields.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged("general.alignment is not a power of two")
    data_start = cursor.at + -cursor.at % alignment
    _check_places(entries, alignment, data_start, file_size)
    return Header(fields, entries, data_start)


class _Cursor:
    def __init__(self, read: Callable[[int], bytes], file_size: int) -> None:
        self._read, self._file_size = read, file_size
        self._window, self._window_start = b"", 0
        self.at = 0

    def take(self, size: int) -> bytes:
        start = self.at
        self._reach(start + size, keep_from=start)
        self.at += size
        return self._window[start - self._window_start : self.at - self._window_start]

    def skip(self, size: int) -> None:
        self.at += size
        self._reach(self.at, keep_from=self.at)

    def skip_strings(self, count: int) -> None:
        """This is the parser's hot loop, since a vocabulary and its merges are several hundred thousand strings."""
        length_at = LENGTH.unpack_from
        while count:
            self._reach(self.at + LENGTH.size, keep_from=self.at)
            window, place = self._window, self.at - self._window_start
            last = len(window) - LENGTH.size
            while count and place <= last:
                place += 8 + length_at(window, place)[0]
                count -= 1
            self.at = self._window_start + place
        self.skip(0)

    def integer(self, code: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(code)), "little")

    def count(self, what: str, limit: int) -> int:
        if (count := self.integer("Q")) > limit:
            raise damaged(f"its header claims {count} {what}")
        return count

    def name(self) -> str:
        try:
            return self.take(self.count("bytes for one name", _MAX_NAME_BYTES)).decode()
        except UnicodeError:
            raise damaged("a name in its header is not UTF-8") from None

    def _reach(self, stop: int, *, keep_from: int) -> None:
        if stop > self._file_size:
            raise cut_short(f"its header goes on beyond its {self._file_size} bytes")
        if stop > _MAX_HEADER_BYTES:
            raise damaged(f"its header claims more than {_MAX_HEADER_BYTES // 2**20} MiB")
        while self._window_start + len(self._window) < stop:
            if not (more := self._read(_READ_BYTES)):
                raise cut_short("it ends within its header")
            dropped = min(keep_from - self._window_start, len(self._window))
            self._window, self._window_start = self._window[dropped:] + more, self._window_start + dropped


def _check_preamble(start: bytes) -> None:
    if start.startswith(b"version "):
        raise Fault("is a Git LFS pointer, and not the model; fetch it with `git lfs pull`")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise Fault("is a web page, and not the model; download it from the link with /resolve/ in it")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise unsupported("it is in the older GGML format; convert the model again")
    if not b"GGUF".startswith(start[:4]):
        raise Fault("does not begin with GGUF; it is damaged or in another format")
    if len(start) < 8:
        raise cut_short(f"it has {len(start)} bytes")
    if int.from_bytes(start[4:], "big") in (1, 2, 3):
        raise unsupported("it is big-endian; use a little-endian file")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise unsupported(f"it is in version {version} of the format, and only 2 and 3 are read")


def _read_field(cursor: _Cursor, key: str) -> Field:
    kind, count = cursor.integer("I"), None
    if kind == GGUFValueType.ARRAY:
        kind, count = cursor.integer("I"), cursor.count(f"items in {quoted(key)}", _MAX_ITEMS)
    if kind != GGUFValueType.STRING and kind not in NUMBER_CODES:
        raise damaged(f"the key {quoted(key)} has the unknown type {kind}")
    kind, start = GGUFValueType(kind), cursor.at
    if kind == GGUFValueType.STRING:
        cursor.skip_strings(1 if count is None else count)
    elif count is not None:
        cursor.skip(count * struct.calcsize(NUMBER_CODES[kind]))
    else:
        layout = struct.Struct("<" + NUMBER_CODES[kind])
        number: Field = layout.unpack(cursor.take(layout.size))[0]
        return number
    return Span(kind, count, start, cursor.at)


def _read_entry(cursor: _Cursor) -> TensorEntry:
    name = cursor.name()
    if not 1 <= (rank := cursor.integer("I")) <= _MAX_RANK:
        raise damaged(f"the tensor {quoted(name)} claims {rank} dimensions")
    shape = tuple(reversed([cursor.integer("Q") for _ in range(rank)]))
    kind, offset = cursor.integer("I"), cursor.integer("Q")
    if kind not in GGML_QUANT_SIZES:
        raise unsupported(f"the tensor {quoted(name)} has the unknown type {kind}; choose another quantization")
    type = GGMLQuantizationType(kind)
    block_values, block_bytes = GGML_QUANT_SIZES[type]
    if 0 in shape or shape[-1] % block_values:
        raise damaged(f"the tensor {quoted(name)} has the shape {list(shape)}, which {type.name} cannot hold")
    return TensorEntry(name, type, shape, offset, math.prod(shape) // block_values * block_bytes)


def _check_places(entries: tuple[TensorEntry, ...], alignment: int, data_start: int, file_size: int) -> None:
    needed = max((data_start + entry.offset + entry.nbytes for entry in entries), default=0)
    if needed > file_size:
        raise cut_short(f"it has {file_size} bytes, and its tensors need {needed}")
    for entry in entries:
        if entry.offset % alignment:
            raise damaged(f"the tensor {quoted(entry.name)} is not aligned")
    for first, second in pairwise(sorted(entries, key=lambda entry: entry.offset)):
        if first.offset + first.nbytes > second.offset:
            raise damaged(f"the tensors {quoted(first.name)} and {quoted(second.name)} overlap")
