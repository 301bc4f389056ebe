"""The AsyncAPI document and the JSON Schemas under docs/."""

import json
import re
import runpy
from functools import reduce
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from headrace.schemas.errors import RequestError
from headrace.schemas.request import parse_request

ROOT = Path(__file__).parents[2]
GENERATOR = runpy.run_path(str(ROOT / "scripts" / "generate_spec.py"))
DOCUMENTS = GENERATOR["documents"]()


def test_they_are_current():
    published = [ROOT / "docs" / "asyncapi.json", *(ROOT / "docs" / "schemas").iterdir()]
    stored = {path.resolve(): json.loads(path.read_text()) for path in published}
    assert stored == DOCUMENTS, "run scripts/generate_spec.py"
    assert (ROOT / "docs" / "fields.md").read_text() == GENERATOR["fields_page"](), "run scripts/generate_spec.py"


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_each_is_well_formed_and_its_references_lead_somewhere(path):
    document = DOCUMENTS[path]
    for schema in document["components"]["schemas"].values() if "asyncapi" in document else [document]:
        Draft202012Validator.check_schema(schema)
    for pointer in re.findall(r'"\$ref": "#/([^"]+)"', json.dumps(document)):
        assert reduce(dict.get, pointer.split("/"), document)


@pytest.mark.parametrize(
    ("fields", "is_legal"),
    [
        ({}, True),
        ({"stop": "x", "temperature": None, "tools": None, "user": "u", "n": 1, "messages": None}, True),
        ({"prompt": None, "messages": [{"role": "user", "content": [{"type": "text", "text": "x"}]}]}, True),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}}, True),
        ({"structured_outputs": {"choice": ["a"], "regex": None}, "thinking_token_budget": -1}, True),
        ({"guided_json": "{}", "nvext": {"max_thinking_tokens": 3}}, True),
        ({"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}, True),
        ({"max_tokens": 100.0, "seed": 7.0, "thinking_token_budget": 1e1, "temperature": 1.0}, True),
        ({"max_tokens": 100.5}, False),
        ({"prompt": None}, False),
        ({"messages": [{"role": "user", "content": "x"}]}, False),
        ({"max_token": 1}, False),
        ({"n": 2}, False),
        ({"top_p": 0, "stop": "", "max_tokens": -1, "repeat_penalty": 1.1, "mirostat": 0, "id_slot": 3}, True),
        ({"top_p": -1}, False),
        ({"mirostat": 2}, False),
        ({"structured_outputs": {"choice": []}}, False),
        ({"response_format": {"type": "yaml"}}, False),
    ],
)
def test_the_request_schema_agrees_with_admission(fields, is_legal):
    body = {"prompt": "x"} | fields
    try:
        is_admitted = bool(parse_request(json.dumps(body).encode()))
    except RequestError:
        is_admitted = False
    schema = DOCUMENTS[ROOT.resolve() / "docs" / "schemas" / "request.json"]
    assert Draft202012Validator(schema).is_valid(body) == is_admitted == is_legal
