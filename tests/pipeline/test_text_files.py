"""Text reads the same in every encoding, wherever the chunks end."""

import io

import pytest

from headrace.pipeline.config import text_files
from headrace.pipeline.config.text_files import chunks_of, is_readable

LINES = ['{"a": "é\U0001f9ed"}', "", "二", "last"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
def test_any_encoding_and_line_ending_gives_the_same_text(monkeypatch, encoding, newline):
    for chunk_bytes in range(4, 12):
        monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk_bytes)
        text = "".join(chunks_of(io.BytesIO(newline.join(LINES).encode(encoding))))
        assert text == "\n".join(LINES)
        assert is_readable(text)


def test_bad_bytes_spoil_their_own_line_alone():
    lines = "".join(chunks_of(io.BytesIO(b"good\nbad \xff\nalso good\ncut \xe4\xba"))).split("\n")
    assert [is_readable(line) for line in lines] == [True, False, True, False]
