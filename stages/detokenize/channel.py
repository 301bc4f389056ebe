"""Decodes the bytes of one channel (reasoning, content or tool calls) into whole characters."""

import codecs
from io import StringIO

from ...parsers.alphabet import as_bytes
from ...parsers.scanner import BLANKS

_MAX_HELD_BLANKS = 16


class Channel:
    """Drops leading characters that are in `trim_start`. `hold_end` holds trailing whitespace until text follows."""

    def __init__(self, *, trim_start: str = "", hold_end: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._trim_start = trim_start
        self._hold_end = hold_end
        self._held = ""
        self._whole = StringIO()

    @property
    def text(self) -> str:
        """All the text that has been returned so far."""
        return self._whole.getvalue()

    def __len__(self) -> int:
        return self._whole.tell()

    def continue_after(self, earlier: bytes) -> None:
        """If `earlier` ends in the middle of a character, let the next bytes complete it. Its text is dropped."""
        self._decoder.decode(earlier)

    def feed(self, symbols: str) -> str:
        text = self._held + self._decoder.decode(as_bytes(symbols))
        if self._trim_start and (text := text.lstrip(self._trim_start)):
            self._trim_start = ""
        if self._hold_end:
            end = max(len(text.rstrip(BLANKS)), len(text) - _MAX_HELD_BLANKS)
            text, self._held = text[:end], text[end:]
        self._whole.write(text)
        return text

    def pause(self, *, cut: bool = False) -> str:
        """Call before a marker. Drops held whitespace, and an unfinished character if a budget `cut` the text."""
        if cut:
            self._decoder.reset()
        if not self._decoder.getstate()[0]:
            self._held = ""
        return self.flush()

    def flush(self) -> str:
        text, self._held = self._held + self._decoder.decode(b"", final=True), ""
        self._whole.write(text)
        return text
