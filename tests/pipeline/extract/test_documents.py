import json
from pathlib import Path

import pytest

from headrace.pipeline.extract.cells import as_cell, dumps, loads
from headrace.pipeline.extract.columns import columns_of
from headrace.pipeline.extract.documents import rows_in
from headrace.schemas.errors import SetupError

CLEAN = 'id,text\n007,"Zoë, 36; ""Z""\nlives here"\n008,Al\n'
ROWS = [["007", 'Zoë, 36; "Z"\nlives here'], ["008", "Al"]]


def read(tmp_path, data, name="in.csv", column=None, encoding="utf-8-sig"):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(rows_in(path, column, encoding, leave_out=Path("out.csv")))


def delimited(by):
    return CLEAN.replace("id,", f"id{by}").replace("7,", f"7{by}").replace("8,", f"8{by}")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        *map(delimited, (";", "\t", ", ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("id,text", "ID, Text "),
        CLEAN.replace("008", "\n,\n \n008") + ",,\n\n",
        "Guests, March; all\n\n" + CLEAN,
        "sep=;\nGuests;\n" + delimited(";"),
        CLEAN.replace("text\n", "text,,\n").replace("Al", "Al,,"),
        CLEAN.rstrip(),
        f"```csv\n{CLEAN}```\n",
        "Message\n" + CLEAN,
        "Guests, March\n" + CLEAN,
        CLEAN.replace("id,", '"Guest\nid",'),
    ],
)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(tmp_path, saved):
    rows = read(tmp_path, saved)
    assert [(list(row.cells.values()), row.document, row.problem) for row in rows] == [
        (each, each[1], None) for each in ROWS
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    with pytest.raises(SetupError, match="--encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert read(tmp_path, CLEAN.encode(encoding), encoding=encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("id,review\n1,a\n", "--column. It has 'id', 'review'"),
        ("id,type,note\n1,email,Hi\n2,text,Book\n3,call,Bye\n", "--column. It has 'id', 'type', 'note'"),
        ("Document,Inbox export\nid,text\n1,hello\n", "give --column"),
        ("text,body\na,b\n", "'text' or 'body'; choose one with --column"),
        ("text,Text\na,b\n", "rename one"),
        ('id,text\n1,a\n2,"b\n3,c\n', "line 3 .* not closed"),
        ('{"id": 1}\n', "It has 'id'"),
    ],
)
def test_what_is_ambiguous_gets_a_message_that_names_the_cause(tmp_path, saved, words):
    with pytest.raises(SetupError, match=words):
        read(tmp_path, saved)


def test_the_rest_of_a_cell_that_lacks_its_quotes_fails_with_that_cause(tmp_path):
    assert "must be in quotes" in read(tmp_path, "id,text\n1,Dear desk\nI cancel\n")[1].problem


def test_a_fence_around_objects_is_no_row(tmp_path):
    rows = read(tmp_path, '```jsonl\n{"text": "a"}\n{"text": "b"}\n```\n', "in.jsonl")
    assert [(row.document, row.problem) for row in rows] == [("a", None), ("b", None)]


def test_a_lone_column_keeps_its_commas_and_a_row_with_too_many_cells_fails_alone(tmp_path):
    assert [row.document for row in read(tmp_path, 'Review\na, b\n"c\nd"\n', column="review")] == ["a, b", "c\nd"]
    assert [bool(row.problem) for row in read(tmp_path, "id,text\n1,a, b\n2,c\n")] == [True, False]


def test_json_lines_keep_their_numbers_as_written(tmp_path):
    line = '{"id": 12345678901234567890123, "price": 19.90, "Text": "a"}'
    rows = read(tmp_path, f"{line}\r\n\r\n[1]\n{json.dumps({'id': 2})}\n", "in.jsonl")
    assert (dumps(rows[0].cells), rows[0].document, [bool(row.problem) for row in rows]) == (
        line,
        "a",
        [False, True, True],
    )


def test_a_folder_gives_its_files_in_order_without_hidden_ones_or_the_output(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, data in {
        "b.txt": b"\xef\xbb\xbfb\r\n",
        "sub/a.md": b"a",
        "c.png": b"\x89",
        ".DS_Store": b"",
        "out.csv.state": b"",
    }.items():
        (tmp_path / name).write_bytes(data)
    rows = list(rows_in(tmp_path, None, "utf-8-sig", leave_out=tmp_path / "out.csv"))
    assert [(row.cells["file"], row.document, bool(row.problem)) for row in rows] == [
        ("b.txt", "b", False),
        ("c.png", "", True),
        ("sub/a.md", "a", False),
    ]


def test_a_formula_stays_text_and_a_number_stays_a_number():
    formulas, others = ["=1+1", "+A1", "-2+3", "@x", "\t=1", " =1"], ["-5", "+4.20", "-1,5", "007", "a=b", "-", ""]
    assert [as_cell(each) for each in formulas + others] == [f"'{each}" for each in formulas] + others
    assert [as_cell(each) for each in loads('[null, true, [1.50, "é"]]')] == ["", "true", '[1.50, "é"]']


def test_nested_fields_become_columns_in_the_schemas_order():
    place = {"properties": {"city": {}, "within": {"$ref": "#/$defs/place"}}}
    home = {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}
    schema = {"properties": {"name": {}, "home": home, "tags": {"items": place}}, "$defs": {"place": place}}
    assert columns_of(schema) == ["name", "home.city", "home.within", "tags"]
