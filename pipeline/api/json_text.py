"""Writes the JSON of replies and bodies. A large part can be encoded beforehand, which takes a tenth of the memory."""

import json
import secrets
from typing import Any

_LINE_BREAKS = [(char.encode(), json.dumps(char)[1:-1].encode()) for char in "\x85\u2028\u2029"]
# The json module cannot insert text as it is, so this stands in for it. It never leaves the process.
_PLACEHOLDER = secrets.token_hex(16)


class Encoded:
    """JSON that `to_json` inserts as it is."""

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data


class EncodedList(Encoded):
    data: bytearray

    def __init__(self) -> None:
        super().__init__(bytearray(b"[]"))

    def extend(self, values: list[Any]) -> int:
        """Returns how many bytes that added."""
        before = len(self.data)
        if values:
            self.data[-1:] = (b"," if before > len(b"[]") else b"") + to_json(values)[1:]
        return len(self.data) - before


def to_json(value: Any) -> bytes:
    parts: list[bytes | bytearray] = []

    def set_aside(part: Encoded) -> str:
        parts.append(part.data)
        return _PLACEHOLDER

    data = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=set_aside).encode()
    if not parts:
        return data
    around = data.split(f'"{_PLACEHOLDER}"'.encode())
    return b"".join(piece for pair in zip(around, [*parts, b""], strict=True) for piece in pair)


def to_json_line(value: Any) -> bytes:
    """JSON without the characters at which splitters such as Python's `splitlines` would break the line."""
    data = to_json(value)
    for char, escape in _LINE_BREAKS:
        data = data.replace(char, escape)
    return data
