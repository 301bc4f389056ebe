"""What a schema's grammar admits. The `jsonschema` package is the independent reference."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from headrace.stages.grammar.refusal import Refusal
from headrace.stages.grammar.schema.formats import ENFORCED_FORMATS
from headrace.stages.grammar.validator_child import find_violation
from support import shared_data
from support.grammars import admits, compiled, wander

INT, TEXT = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def in_a_tag(schema):
    return {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": schema}}


class Person(BaseModel):
    name: str = Field(max_length=5)
    friend: "Person | None" = None


ENFORCED = {
    "multipleOf": ({"type": "integer", "multipleOf": 5, "minimum": 1}, [15], [13, 0]),
    "cents": ({"type": "number", "multipleOf": 0.25, "maximum": 9}, [1.75, -2], [1.7, 9.25]),
    "allOf": ({"allOf": [record(a=INT), record(b=INT)]}, [{"a": 1, "b": 2}], [{"a": 1}, {"b": 2}]),
    "named like keywords": (record(uniqueItems=INT, title=TEXT), [{"uniqueItems": 1, "title": ""}], [{"title": ""}]),
    "pattern and length": ({**TEXT, "pattern": r"^\d+$", "maxLength": 4}, ["1234"], ["123456"]),
    "the same, untyped": ({"pattern": r"^\d+$", "maxLength": 4}, ["1234"], ["123456"]),
    "escapes under a length": ({**TEXT, "minLength": 2, "maxLength": 4}, ['a"\\\n', "é🧭"], ["abcde", "\n"]),
    "unanchored": ({"pattern": 'a"|^b|c$'}, ['xa"x', "bx", "xc"], ["xbx", "cx"]),
    "leading lookahead": ({"pattern": r"^(?!.*\.\.)(?=.*\d)[\w.]+$"}, ["a.1"], ["a..1", "a.b"]),
    "unique choices": ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, [["b", "a"], []], [["a", "a"]]),
    "enum and type": ({**TEXT, "enum": ["a", 1, "long"], "maxLength": 2}, ["a"], [1, "long"]),
    "not": ({"type": ["string", "integer"], "not": {"enum": ["a", 3]}}, ["b", 4], ["a", 3]),
    "overlapping oneOf": ({**INT, "oneOf": [{"minimum": 2}, {"maximum": 5}]}, [1, 6], [2, 5]),
    "oneOf of required": (
        {"type": "object", "properties": {"a": INT, "b": INT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "if": (
        record(k=TEXT, n=INT) | {"if": {"properties": {"k": {"const": "x"}}}, "then": record(n={"maximum": 0})},
        [{"k": "x", "n": 0}, {"k": "y", "n": 7}],
        [{"k": "x", "n": 7}],
    ),
    "dependentRequired": (
        {"properties": {"a": INT, "b": INT}, "dependentRequired": {"a": ["b"]}},
        [{"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "counted properties": (
        {
            "properties": dict.fromkeys("abc", INT),
            "additionalProperties": False,
            "minProperties": 2,
            "maxProperties": 2,
        },
        [{"a": 1, "c": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "names": (
        {"patternProperties": {"^n": INT}, "additionalProperties": TEXT, "propertyNames": {"maxLength": 2}},
        [{"n1": 1, "s": ""}],
        [{"n1": ""}, {"s": 1}, {"long": ""}],
    ),
    "tuple": ({"prefixItems": [INT, TEXT], "items": False, "minItems": 1}, [[1], [1, "a"]], [[], ["a"], [1, "a", 2]]),
    "draft 4": (
        {**DRAFT_4, "items": [{**INT, "minimum": 1, "exclusiveMinimum": True}], "additionalItems": False},
        [[2]],
        [[1], [2, 2]],
    ),
    "nullable": (
        record(a={**INT, "nullable": True}, b={"$ref": "#/$defs/名 前", "nullable": True}) | {"$defs": {"名 前": INT}},
        [{"a": None, "b": None}, {"a": 1, "b": 1}],
        [{"a": 1, "b": ""}],
    ),
    "pydantic": (Person.model_json_schema(), [{"name": "Zoë", "friend": {"name": "李"}}], [{"name": "Zoë Li"}]),
    "date": ({"format": "date"}, ["2024-02-29"], ["2023-02-29", "2024-04-31"]),
    "uuid under draft 4": ({**DRAFT_4, "format": "uuid"}, ["0" * 8 + "-0000" * 4 + "0" * 8], ["x"]),
    "long strings": (
        {"items": {**TEXT, "minLength": 2, "maxLength": 200}},
        [["a" * 200, "é" * 200, '"\n'], ["a" * 199 + "\n"]],
        [["a" * 201], ["ab", "a" * 200 + "\n"], ["\n"]],
    ),
    "exponents": ({"exclusiveMinimum": 1e-08, "maximum": 5e20}, [2.5e-07, 1e19, 0.5], [1e-08, 9e-09, 6e20, -1e-05]),
    "null for unset": ({**TEXT, "enum": None, "items": None, "maxLength": 1}, ["a"], ["ab", None]),
    "a format that is no string's": (record(a={"format": "int32"}), [{"a": 3}], [{}]),
    "a reference past nullable": (
        record(a={"anyOf": [INT, TEXT], "nullable": True}, b={"$ref": "#/properties/a/anyOf/1"}),
        [{"a": None, "b": "x"}],
        [{"a": None, "b": None}],
    ),
    "a reference to a value": (
        record(a={"const": {"title": "t"}}, b={"$ref": "#/properties/a/const"}),
        [{"a": {"title": "t"}, "b": 1}],
        [{"a": {}, "b": 1}],
    ),
    "a reference to a map": (
        record(title=INT, b={"$ref": "#/properties"}),
        [{"title": 1, "b": 1}],
        [{"title": "", "b": 1}],
    ),
    "escaped angles": ({"pattern": r"^\<a\>\\<$"}, ["<a>\\<"], ["a\\<"]),
    "browsers' classes": ({"pattern": r"^[^][\u0000-\uDFFF]$"}, ["\na"], ["a"]),
    "a bracket that leads its class": ({"pattern": r"^\[[^]]*\]$"}, ["[ab]"], ["[]]"]),
    "a loose class after a lookahead": ({"pattern": r"^(?=.*\d)[\w-.]+$"}, ["a-1."], ["a-", "1!"]),
    "two spellings of one pattern": (
        {"patternProperties": {r"^\<": INT, "^<": {"minimum": 5}}},
        [{"<": 5}],
        [{"<": 4}, {"<": 5.5}],
    ),
    "loose escapes": ({"pattern": r"^[\w-.]\_$"}, ["._"], ["!_"]),
}


@pytest.mark.parametrize("tagged", [False, True], ids=["bare", "in a tag"])
@pytest.mark.parametrize(("schema", "valid", "invalid"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_enforces_the_keyword(schema, valid, invalid, tagged):
    grammar = compiled(in_a_tag(schema), "structural_tag") if tagged else compiled(schema)
    assert grammar.checked_at_end == ()
    for value in valid + invalid:
        text = json.dumps(value, ensure_ascii=False)
        assert admits(grammar, text) == (find_violation(json.dumps(schema), text) is None) == (value in valid), text
    for seed in range(3):
        if text := wander(grammar, seed, limit=300):
            assert find_violation(json.dumps(schema), json.dumps(json.loads(text))) is None, text


@pytest.mark.parametrize(
    ("schema", "pointer", "miss"),
    [
        (record(tags={"items": TEXT, "uniqueItems": True}), "/properties/tags/uniqueItems", {"tags": ["a", "a"]}),
        ({"items": INT, "contains": {"const": 1}}, "/contains", [2]),
        ({"pattern": r"^(.)\1$"}, "/pattern", "ab"),
        ({**INT, "not": {"multipleOf": 2}}, "/not", 4),
    ],
)
def test_what_no_grammar_enforces_is_listed_and_caught_at_the_end(schema, pointer, miss):
    grammar = compiled(schema)
    assert grammar.checked_at_end == (pointer,)
    assert admits(grammar, json.dumps(miss))
    assert f"`{pointer}`" in find_violation(json.dumps(schema), json.dumps(miss))


LOOP = {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (LOOP, "back to itself"),
        (record(a={"$ref": "#"}), "without end"),
        (record(a={"$ref": "#/$defs/gone"}), "`/properties/a/$ref`"),
        ({"$ref": "https://example.invalid/a.json"}, "nothing is fetched"),
        (record(a={"type": "text"}), "`type` at `/properties/a/type`"),
        (record(a={"pattern": "("}), "`/properties/a/pattern` is not a valid regular expression"),
        (record(a={**INT, "minimum": 1.2, "maximum": 1.8}), "`/properties/a` exclude every value"),
        ({**TEXT, "pattern": "^a{3}$", "maxLength": 2}, "no value"),
        ({"type": "array", "items": {"const": "a"}, "minItems": 2, "uniqueItems": True}, "no value"),
        ({"enum": []}, "no value"),
        ("false", "no value"),
        ('{"const": NaN}', "not finite"),
        ('{"const": "\\ud800"}', "surrogate"),
        ("{", "line 1, column 2"),
        ("[]", "must be a JSON object"),
    ],
)
def test_a_refusal_names_the_place_and_the_cause(schema, words):
    with pytest.raises(Refusal) as raised:
        compiled(schema)
    assert raised.value.code == "grammar_invalid"
    assert words in raised.value.reason


@pytest.mark.parametrize(("string", "backend"), [(TEXT, "xgrammar"), ({**TEXT, "maxLength": 9}, "llguidance")])
def test_both_backends_write_the_same_layouts(string, backend):
    schema = record(z=string, a={"type": "array", "items": record(b={"const": {"c": [1]}})})
    value = {"z": " \n  ", "a": [{"b": {"c": [1]}}] * 2}
    texts = {
        "spaced": json.dumps(value),
        "compact": json.dumps(value, separators=(",", ":")),
        "indented": json.dumps(value, indent=2),
    }
    for layout in (*texts, "flexible"):
        grammar = compiled(schema, layout=layout)
        assert grammar.backend == backend
        assert [name for name, text in texts.items() if admits(grammar, text)] in ([layout], list(texts))
        assert admits(grammar, texts["compact"]) == (layout in ("compact", "flexible"))
        assert not admits(grammar, json.dumps(value, sort_keys=True))
        assert not admits(grammar, "{" + "\n" * 17 + texts["spaced"][1:])


def test_a_model_cannot_go_on_for_ever_where_the_schema_is_silent():
    assert not admits(compiled({"type": "number"}), "0." + "0" * 21)
    assert not admits(compiled(INT), "1" * 21)
    assert not admits(compiled(record(a=INT)), '{"a": 1, "b": 2}')
    assert not admits(compiled({"properties": {"a": INT}}), '{"b": 2}')
    grammar = compiled({"properties": {"a": INT}, "additionalProperties": True})
    assert admits(grammar, '{"b": 2, "a": 1}')
    assert not admits(grammar, '{"\\u0061": "not a number"}')


def test_the_order_is_that_of_properties_and_not_that_of_required():
    grammar = compiled({"properties": dict.fromkeys("abc", INT), "required": list("cab")})
    assert [each for each in ("abc", "cab") if admits(grammar, json.dumps(dict.fromkeys(each, 1)))] == ["abc"]


def test_a_raw_control_character_is_not_json():
    assert not any(admits(compiled(schema), '"a\tb"') for schema in (TEXT, {"maxLength": 9}, {"pattern": "[^,]"}))


@pytest.mark.parametrize("name", sorted(ENFORCED_FORMATS))
def test_a_format_admits_only_valid_values(name):
    schema = json.dumps({"format": name})
    grammar = compiled(schema)
    assert [text for seed in range(15) if (text := wander(grammar, seed)) and find_violation(schema, text)] == []


DECIMALS = st.decimals(-120, 120, places=2)


@settings(max_examples=40)
@given(DECIMALS, DECIMALS, st.booleans(), st.booleans(), st.lists(DECIMALS, max_size=6))
def test_number_bounds_are_exact(first, second, low_open, high_open, others):
    low, high = min(first, second), max(first, second) + Decimal("0.01")
    names = "exclusiveMinimum" if low_open else "minimum", "exclusiveMaximum" if high_open else "maximum"
    grammar = compiled({"type": "number", names[0]: float(low), names[1]: float(high)})
    for value in [*others, *(edge + Decimal(step) for edge in (low, high) for step in ("0", "0.001", "-0.001"))]:
        inside = low < value < high or (value == low and not low_open) or (value == high and not high_open)
        assert admits(grammar, f"{value + 0:f}") == inside, value


def _combined(inner):
    some, keys = st.lists(inner, min_size=1, max_size=3), st.sampled_from("abc")
    keywords = {
        "properties": st.dictionaries(keys, inner, max_size=2),
        "required": st.lists(keys, max_size=2, unique=True),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], some),
        **dict.fromkeys(["not", "if", "then", "else", "items", "additionalProperties"], inner),
    }
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


LEAVES = [INT, TEXT, True, False, {"minimum": 2}, {"enum": [1, "a", None]}, {"maxLength": 1}, {"pattern": "^a"}]


SCHEMAS = st.recursive(st.sampled_from([*LEAVES, {"minItems": 1}, {"maxProperties": 1}]), _combined, max_leaves=6)


def test_any_text_of_a_fully_enforced_schema_is_valid():
    """A schema gives no text if it is refused, is not fully enforced, or runs long, so count those that give one."""
    checked = set()

    @settings(max_examples=150)
    @given(SCHEMAS)
    def check(schema):
        try:
            grammar = compiled(schema)
        except Refusal as refusal:
            grammar, reason = None, refusal.reason
            assert "no value" in reason
        for seed in range(4 if grammar and not grammar.checked_at_end else 0):
            if text := wander(grammar, seed, limit=150):
                jsonschema.Draft202012Validator(schema).validate(json.loads(text))
                checked.add(json.dumps(schema))

    check()
    assert len(checked) >= 60


def _assert_no_invalid_instance_succeeds(group, grammar):
    for test in group.get("tests", ()):
        text = json.dumps(test["data"], ensure_ascii=False)
        if not test["valid"] and admits(grammar, text):
            assert grammar.checked_at_end
            assert find_violation(json.dumps(group["schema"]), text)


def test_a_sample_of_real_schemas_is_served_and_safe():
    lines = shared_data("real-schemas.jsonl").read_bytes().splitlines()
    for group in map(json.loads, random.Random(0).sample(lines, 40)):
        _assert_no_invalid_instance_succeeds(group, compiled(group["schema"]))


def test_no_invalid_instance_of_the_official_suite_succeeds():
    served = 0
    for file in shared_data("json-schema-test-suite").glob("*.json"):
        for group in json.loads(file.read_bytes()):
            try:
                grammar = compiled(group["schema"])
            except Refusal:
                continue
            served += 1
            _assert_no_invalid_instance_succeeds(group, grammar)
    assert served >= 350
