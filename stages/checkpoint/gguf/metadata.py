"""A header's keys, each read with its type and range checked."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gguf import GGUFValueType

from .faults import Fault, cut_short, damaged, quoted
from .header import LENGTH, NUMBER_CODES, Field, Span

_FLOATS = (GGUFValueType.FLOAT32, GGUFValueType.FLOAT64)
_MAX_SIZE = 2**24


@dataclass(frozen=True)
class Metadata:
    """A key without a default is required. Every method raises `Fault`."""

    fields: Mapping[str, Field]
    read: Callable[[int, int], bytes]
    """Returns the file's bytes between two offsets."""
    prefix: str = ""

    def under(self, prefix: str) -> "Metadata":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.fields

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_SIZE) -> int:
        if type(value := self._field(key, default)) is not int:
            raise self._wrong(key, "a whole number")
        if not least <= value <= most:
            raise damaged(f"{self.prefix}{key} is {value}, and must be from {least} to {most}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        """Read a number of 0 or more. A float32 is returned as the shortest decimal that rounds to it."""
        value = self._field(key, default)
        if isinstance(value, Span | bool) or not (math.isfinite(value) and value >= 0):
            raise self._wrong(key, "a finite number of 0 or more")
        return _shortest(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.real(key, default)):
            raise self._wrong(key, "above 0")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._field(key, default), bool):
            raise self._wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if default is not None and key not in self:
            return default
        span = self._field(key, None)
        if not isinstance(span, Span) or span.count is not None:
            raise self._wrong(key, "a string")
        return next(self._strings(key, span))

    def texts(self, key: str) -> Iterator[str]:
        span = self._array(key)
        if span.kind != GGUFValueType.STRING:
            raise self._wrong(key, "a list of strings")
        return self._strings(key, span)

    def numbers(self, key: str, count: int, *, whole: bool = True) -> tuple[Any, ...]:
        span = self._array(key)
        if span.kind == GGUFValueType.STRING or (whole and span.kind in _FLOATS) or span.count != count:
            raise self._wrong(key, f"a list of {count} {'whole ' * whole}numbers")
        return struct.unpack(f"<{count}{NUMBER_CODES[span.kind]}", self.read(span.start, span.stop))

    def for_each(self, key: str, count: int, default: int | None = None) -> list[int]:
        """A size that is given once for all of `count` layers, or for each of them, with 0 where it does not apply."""
        if not self.is_list(key):
            return [self.integer(key, default)] * count
        sizes = list(self.numbers(key, max(count, self.length(key))))[:count]
        if not 0 <= min(sizes) <= max(sizes) <= _MAX_SIZE or not any(sizes):
            raise self._wrong(key, "a list of sizes")
        return sizes

    def is_list(self, key: str) -> bool:
        span = self.fields.get(self.prefix + key)
        return isinstance(span, Span) and span.count is not None

    def length(self, key: str) -> int:
        return self._array(key).count or 0

    def literal(self) -> list[tuple[str, float | bytes]]:
        """Every key under the prefix, with its value as it is stored."""
        return [
            (key, self.read(value.start, value.stop) if isinstance(value, Span) else value)
            for key, value in sorted(self.fields.items())
            if key.startswith(self.prefix)
        ]

    def _field(self, key: str, default: Field | None) -> Field:
        if (value := self.fields.get(self.prefix + key, default)) is None:
            raise damaged(f"it lacks the key {quoted(self.prefix + key)}")
        return value

    def _array(self, key: str) -> Span:
        span = self._field(key, None)
        if not isinstance(span, Span) or span.count is None:
            raise self._wrong(key, "a list")
        return span

    def _strings(self, key: str, span: Span) -> Iterator[str]:
        data, stop, length_at = self.read(span.start, span.stop), 0, LENGTH.unpack_from
        try:
            for _ in range(1 if span.count is None else span.count):
                start = stop + 8
                stop = start + length_at(data, stop)[0]
                yield data[start:stop].decode()
        except UnicodeError:
            raise self._wrong(key, "UTF-8") from None
        except (struct.error, OverflowError):
            raise cut_short("it changed while it was read") from None

    def _wrong(self, key: str, expected: str) -> Fault:
        return damaged(f"the key {quoted(self.prefix + key)} is not {expected}")


def _shortest(value: float) -> float:
    try:
        stored = struct.pack("f", value)
        decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next(decimal for decimal in decimals if struct.pack("f", decimal) == stored)
    except OverflowError:
        return value
