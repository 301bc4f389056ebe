"""Reads users' text files: UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ending."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

_CHUNK_BYTES = 64 * 1024
# Decoding never yields half a surrogate pair, so one can stand for bytes that are not text.
_UNREADABLE = re.compile("[\ud800-\udfff]")
codecs.register_error("headrace.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def chunks_of(file: BinaryIO) -> Iterator[str]:
    """Every line ending becomes a newline. Undecodable bytes raise nothing; `is_readable` finds them."""
    head = file.read(_CHUNK_BYTES)
    bytes_to_text = codecs.getincrementaldecoder(json.detect_encoding(head))(errors="headrace.mark")
    decoder = io.IncrementalNewlineDecoder(bytes_to_text, translate=True)
    yield decoder.decode(head)
    yield from map(decoder.decode, iter(partial(file.read, _CHUNK_BYTES), b""))
    yield decoder.decode(b"", final=True)


def is_readable(text: str) -> bool:
    return not _UNREADABLE.search(text)
