"""One channel's bytes as whole characters."""

import codecs
from io import StringIO

from ...parsers.alphabet import as_bytes
from ...parsers.scanner import BLANKS

_MAX_HELD_BLANKS = 16


class Channel:
    """`trim_start` lists what to drop at the start. With `hold_end`, trailing whitespace waits to see what follows."""

    def __init__(self, *, trim_start: str = "", hold_end: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._trim_start = trim_start
        self._hold_end = hold_end
        self._held = ""
        self._whole = StringIO()

    @property
    def text(self) -> str:
        """All that was given out."""
        return self._whole.getvalue()

    def continue_after(self, earlier: bytes) -> None:
        """Keep the unfinished character that `earlier` ends in, if any, and none of its text."""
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
        """A marker follows, so held whitespace was its padding. A character that was `cut` by force is dropped."""
        if cut:
            self._decoder.reset()
        if not self._decoder.getstate()[0]:
            self._held = ""
        return self.flush()

    def flush(self) -> str:
        text, self._held = self._held + self._decoder.decode(b"", final=True), ""
        self._whole.write(text)
        return text
