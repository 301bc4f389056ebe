"""Reading a batch's input, however it was saved."""

import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.pipeline.batch import splitting
from headrace.pipeline.batch.entries import entries_in
from headrace.pipeline.batch.splitting import pieces_of

CHAT = {"messages": [{"role": "user", "content": 'Zoë said "[{,\\" \u2028 🧭'}]}
LINES = [
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
    {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": "x"}},
    CHAT,
]
TEXTS = [json.dumps(line, ensure_ascii=False) for line in LINES]
PLAIN = "\n".join(TEXTS) + "\n"
SAVED = {
    "no last newline": PLAIN.rstrip().encode(),
    "BOM": PLAIN.encode("utf-8-sig"),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE with no BOM": PLAIN.encode("utf-16-be"),
    "UTF-32": PLAIN.encode("utf-32"),
    "blank lines": ("\n \n" + PLAIN.replace("\n", "\n\t\n\n")).encode(),
    "joined files": b"".join(f"{text}\n".encode("utf-8-sig") for text in TEXTS),
    "commas": PLAIN.replace("\n", ",\n").encode(),
    "array": json.dumps(LINES).encode(),
    "indented array": json.dumps(LINES, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(line, indent=2) for line in LINES).encode(),
}


def read(data, **options):
    return list(entries_in(io.BytesIO(data), **options))


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_gives_the_same_entries(data):
    entries = read(data)
    assert [(entry.custom_id, entry.endpoint, json.loads(entry.body)) for entry in entries] == [
        ("a", "chat", CHAT),
        (7, "text", {"prompt": "x"}),
        ("request-3", None, CHAT),
    ]
    assert [entry.key for entry in entries] == [entry.key for entry in read(PLAIN.encode())]


BAD = {
    b"{": "never closed",
    b'{"prompt": "x}': "Line 1 is not JSON",
    b"[1, 2]": "not a JSON object",
    b"[]": "not a JSON object",
    b'{"prompt": "caf\xe9"}': "Save the file as UTF-8",
    b'{"prompt": "\\ud83d"}': "surrogate",
    b'{"prompt": "a", "prompt": "b"}': "twice",
    b'{"prompt": ' + b"[" * 100_000: "nests too deeply",
    b'{"custom_id": [], "prompt": "x"}': "`custom_id`",
    b'{"custom_id": "\\ud83d", "prompt": "x"}': "`custom_id`",
    b'{"body": "x"}': "`body`",
    b'{"method": "GET", "body": {}}': "`method`",
    b'{"url": "/v1/embeddings", "body": {}}': "`url`",
    b'{"body": {}, "max_tokens": 3}': "`max_tokens`",
}


@pytest.mark.parametrize(("line", "said"), BAD.items(), ids=BAD.values())
def test_a_bad_line_is_told_apart_from_the_rest(line, said):
    bad, good = read(line + b'\n\n{"prompt": "x"}')
    assert said in bad.problem.message
    assert json.loads(bad.failed(bad.problem))["error"]["line"] == 1
    assert (good.line, good.problem) == (3, None)


@pytest.mark.parametrize("first", [b'[{"custom_id": "x", "body": {', b'{\n "prompt": "cut'])
def test_an_entry_that_is_never_closed_does_not_swallow_the_next(first):
    assert [bool(entry.problem) for entry in read(first + b'\n{"prompt": "a"}\n{"prompt": "b"}')] == [
        True,
        False,
        False,
    ]


def test_a_bad_item_of_an_array_has_its_line_too():
    entries = read(b'\n[\n {"prompt": "a"},\n {\n  "prompt": oops\n },\n 5,\n {"prompt": "b"},\n {"prompt": "cut')
    assert [(entry.line, entry.problem is None) for entry in entries] == [
        (3, True),
        (4, False),
        (7, False),
        (8, True),
        (9, False),
    ]
    assert "Line 5" in entries[1].problem.message


def test_an_endless_line_is_not_held(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_ENTRY_CHARS", 100)
    huge, small = read(b"x" * 200_000 + b'\n{"prompt": "x"}')
    assert (huge.problem.code, small.problem) == ("too_large", None)


def test_the_model_is_dropped_only_when_asked():
    data = b'{"body": {"model": "other", "prompt": "x"}}'
    assert [b"other" in read(data, any_model=drop)[0].body for drop in (False, True)] == [True, False]


_text = st.text('\\"[]{},\n é', max_size=6)
_values = st.recursive(
    _text | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_text, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(_text, _values, max_size=2), max_size=4), st.sampled_from([None, 1]), st.integers(1, 7))
def test_an_array_splits_as_the_json_module_reads_it_wherever_the_chunks_end(items, indent, size):
    items = [{"first": "x" * 1024}, *items]
    text = json.dumps(items, indent=indent)
    pieces = list(pieces_of(text[at : at + size] for at in range(0, len(text), size)))
    assert [json.loads(piece.text) for piece in pieces] == items
    lines = text.split("\n")
    assert all(piece.text.split("\n")[0] in lines[piece.line - 1] for piece in pieces)
