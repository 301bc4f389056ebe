"""A message as it is read from a stream."""

from typing import NamedTuple


class Stored(NamedTuple):
    seq: int
    subject: str
    data: bytes
    stored_at: float = 0.0
    raw_headers: bytes = b""

    def header(self, name: str) -> str | None:
        lines = (line.partition(":") for line in self.raw_headers.decode(errors="replace").split("\r\n"))
        return next((value.strip() for key, _, value in lines if key == name), None)
