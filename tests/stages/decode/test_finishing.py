"""`on_length`, `repetition_detection`, `field_confidence` and `schema_in_prompt`, from the request to the result."""

import json
import random
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from headrace.schemas.errors import Failure, RequestError
from headrace.schemas.job import Repetition
from headrace.stages.decode.finishing.repetition import LoopDetector
from headrace.stages.grammar.outline import Outline
from support.families import FAMILIES, deploy
from support.finishing import compiled_job, finish, saying
from support.grammars import admits, compiled, wander
from support.scripted import ScriptedModel
from support.turns import tool

TEXT = {"type": "string"}
ORDER = {
    "type": "object",
    "properties": {
        "name": TEXT,
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
        "note": TEXT,
        "day": {"type": "string", "format": "date"},
        "total": {"type": ["number", "null"]},
    },
    "required": ["name", "items", "day", "total"],
    "$defs": {"item": tool("", what=TEXT, count={"type": "integer", "minimum": 1})["function"]["parameters"]},
}
WHOLE = {
    "name": 'Zoë "Z" <b> 🧭',
    "items": [{"what": "tea", "count": 12}, {"what": "a/b", "count": 3}],
    "note": "soon",
    "day": "2026-03-04",
    "total": 19.5,
}
ANSWER = json.dumps(WHOLE, ensure_ascii=False)
CLOSING = {"json_schema": ORDER, "on_length": "close", "field_confidence": True}
LOOPS = {"repetition_detection": {"max_pattern_size": 40, "min_count": 3, "min_pattern_size": 2}}
PLAIN = {"reasoning_effort": "none"}


def run(text, family="qwen3", doubts=(), options=None, **body):
    deployment = deploy(family)
    job = compiled_job(deployment, **body)
    return (
        job
        if isinstance(job, Failure)
        else finish(deployment, job, saying(deployment, job, text, doubts), **options or {})
    )


def leaves(value, pointer=""):
    if not isinstance(value, dict | list):
        return {pointer: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, each in items for at, leaf in leaves(each, f"{pointer}/{key}").items()}


def test_at_every_limit_the_answer_is_valid_and_nothing_made_up_passes_as_read():
    whole, outcomes = run(ANSWER, json_schema=ORDER, **PLAIN), set()
    for limit in (*range(40, len(whole.tokens), 3), len(whole.tokens) - 1, len(whole.tokens)):
        closed = run(ANSWER, max_tokens=limit, **CLOSING, **PLAIN)
        if isinstance(closed, Failure):
            assert (outcomes, closed.param) == (set(), "max_tokens")
            continue
        outcomes.add(closed.finish_reason)
        assert len(closed.tokens) <= limit
        Draft202012Validator(ORDER, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(closed.value)
        start = closed.closings[0].start if closed.closings else limit
        assert closed.tokens[:start] == whole.tokens[:start]
        got, meant, shortened = leaves(closed.value), leaves(WHOLE), closed.shortened or ()
        assert all(value == meant[at] for at, value in got.items() if at not in shortened)
        assert all(any(at.startswith(each) for each in shortened) for at in meant.keys() - got.keys())
        assert closed.confidence.keys() == got.keys()
        assert {at for at, figure in closed.confidence.items() if figure == 0} == got.keys() & set(shortened)
    assert outcomes == {"length", "stop"}


def test_shortened_names_what_was_cut_and_filled_and_nothing_else():
    closed = run(ANSWER, max_tokens=len(run(ANSWER, json_schema=ORDER, **PLAIN).tokens) - 18, **CLOSING, **PLAIN)
    items = [WHOLE["items"][0], {"what": "a", "count": 1}]
    assert closed.value == {"name": WHOLE["name"], "items": items, "day": closed.value["day"], "total": None}
    assert closed.shortened == ("", "/items", "/items/1/what", "/items/1/count", "/day", "/total")


@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1", "granite3_3", "openai_gptoss", "hunyuan_a13b"])
@pytest.mark.parametrize("thought", ["Hm.", "Hm. " * 100])
def test_reasoning_leaves_room_in_each_family(family, thought):
    text = FAMILIES[family].transcript(thought, ANSWER)
    exact = len(deploy(family).encode(text)) if len(thought) < 9 else 0
    for limit in (*range(70, 140, 23), *(range(exact - 12, exact + 1, 2) if exact else ())):
        if not isinstance(closed := run(text, family, max_tokens=limit, **CLOSING), Failure):
            assert Draft202012Validator(ORDER).is_valid(closed.value), limit


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ({"enum": ["Zürich", "Zug"]}, "Zürich"),
        ({"type": "string", "pattern": "^[А-Яа-я ]+$"}, "Иван Петров"),
        ({"const": "<|im_end|>"}, "<|im_end|>"),
    ],
)
def test_an_ending_can_follow_half_a_character_and_can_spell_a_control_token(field, value):
    schema, text = (
        tool("", a=TEXT, b=field)["function"]["parameters"],
        json.dumps({"a": "x", "b": value}, ensure_ascii=False),
    )
    deployment, closed = deploy("qwen3"), []
    for limit in range(14, 32):
        if not isinstance(
            job := compiled_job(deployment, json_schema=schema, on_length="close", max_tokens=limit, **PLAIN), Failure
        ):
            closed.append(finish(deployment, job, saying(deployment, job, text)))
    assert closed
    assert all(Draft202012Validator(schema).is_valid(each.value) for each in closed)


def loop(said):
    """It repeats an item for as long as it may, and answers the fields after the list."""
    for start, rest in (('"day": "', '2026-03-04", "total": 5}'), ("]", ', "day": "')):
        if start in said:
            return rest[len(said.partition(start)[2]) :]
    return ('{"name": "Al", "items": [' + '{"what": "tea", "count": 1}, ' * 99)[len(said) :]


def test_a_loop_is_left_by_closing_its_list_and_the_other_fields_are_answered():
    left = run(loop, json_schema=ORDER, **LOOPS, **PLAIN)
    assert (left.finish_reason, left.value["day"], left.value["total"]) == ("length", "2026-03-04", 5)
    assert 3 <= len(left.value["items"]) <= 4
    assert left.shortened[0] == "/items"
    assert all(each.startswith("/items") for each in left.shortened)


def test_a_loop_in_a_string_closes_that_string_alone():
    def stammer(said):
        start, rest = '{"name": "', ', "items": [{"what": "tea", "count": 1}], "day": "2026-03-04", "total": 5}'
        closed = said[len(start) :].find('"')
        return (start + "ha " * 99)[len(said) :] if closed < 0 else rest[len(said) - len(start) - closed - 1 :]

    left = run(stammer, json_schema=ORDER, **LOOPS, **PLAIN)
    assert (left.value["name"], len(left.value["items"]), left.shortened) == ("ha ha ha ", 1, ("/name",))


def test_a_loop_ends_free_text():
    ended = run("So: " + "ha " * 99, **LOOPS, **PLAIN)
    assert (ended.text, ended.finish_reason, ended.stop_reason, ended.shortened) == (
        "So: ha ha ha",
        "length",
        "repetition",
        None,
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_detector_agrees_with_a_plain_search(seed):
    rng, tokens = random.Random(seed), []
    limits = Repetition(
        min_pattern_size=rng.randint(0, 2), max_pattern_size=rng.randint(2, 5), min_count=rng.randint(2, 3)
    )
    detector, count = LoopDetector(limits), limits.min_count
    for _ in range(200):
        tokens.append(rng.randrange(2))
        sizes = range(max(limits.min_pattern_size, 1), limits.max_pattern_size + 1)
        looping = (
            size * count
            for size in sizes
            if len(tokens) >= size * count and tokens[-size * count :] == tokens[-size:] * count
        )
        assert detector.add(tokens[-1]) == next(looping, 0)


def test_confidence_falls_where_the_model_wavered_and_forced_text_does_not_count():
    rated = run(ANSWER, doubts=('"count": 1', '"note": "so'), json_schema=ORDER, field_confidence=True, **PLAIN)
    assert (rated.value, rated.finish_reason, rated.shortened) == (WHOLE, "stop", None)
    unsure = {at: figure for at, figure in rated.confidence.items() if figure < 0.99}
    assert unsure == pytest.approx({"/items/0/count": 0.525, "/note": 0.525}, abs=0.01)
    forced = run(
        "x", json_schema=tool("", kind={"const": "order"})["function"]["parameters"], field_confidence=True, **PLAIN
    )
    assert forced.confidence == {"/kind": 1.0}


@pytest.mark.parametrize(
    ("text", "fields"), [(ANSWER, {"max_tokens": 100}), (loop, LOOPS), (loop, LOOPS | {"max_tokens": 150})]
)
def test_a_takeover_around_a_closing_gives_the_same_text_and_figures(text, fields):
    deployment = deploy("qwen3")
    job = compiled_job(deployment, **CLOSING, **PLAIN, **fields)
    unbroken = finish(deployment, job, saying(deployment, job, text, ("te",)))
    assert unbroken.shortened
    edges = [each.start + offset for each in unbroken.closings for offset in (-1, 0, 1, each.tokens - 1, each.tokens)]
    for cut in sorted({*range(1, len(unbroken.tokens), 25), *edges} & {*range(1, len(unbroken.tokens) + 1)}):
        assert (
            finish(deployment, job, saying(deployment, job, text, ("te",)), unbroken, cut, drafts=cut % 2) == unbroken
        ), cut


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Line(BaseModel):
    price: Decimal
    capped: Decimal = Field(max_digits=5, decimal_places=2)
    share: Decimal = Field(gt=0, max_digits=4, decimal_places=1)
    short: Decimal = Field(max_digits=3)
    fee: Decimal = Field(ge=0, max_digits=4)
    rate: Decimal = Field(max_digits=2, decimal_places=2)
    size: Size | None = None


class Invoice(BaseModel):
    id: UUID
    day: date
    at: datetime
    clock: time | None
    lasts: timedelta | None = None
    code: int | str = 0
    lines: list[Line] = Field(min_length=1)
    parent: "Invoice | None" = None
    labels: dict[str, int] = {}


SCHEMAS = [
    ORDER,
    Invoice.model_json_schema(),
    {"type": "array", "items": {"type": "string", "pattern": "^[A-Z]{2}-\\d+$", "maxLength": 9}, "minItems": 2},
    {"properties": {"a": {"type": "integer", "minimum": 100, "multipleOf": 7}}, "additionalProperties": True},
    {"oneOf": [tool("", a={"const": 1}, b=TEXT)["function"]["parameters"], {"enum": [[1, 2], "é", None]}]},
    {},
]


@pytest.mark.parametrize("layout", ["spaced", "indented", "flexible"])
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_the_shortest_ending_of_any_start_is_in_the_grammar(schema, layout):
    grammar = compiled(schema, layout=layout, closable=True)
    outline, texts = Outline(grammar.outline), list(filter(None, (wander(grammar, seed, 600) for seed in range(4))))
    assert texts
    for text in texts:
        for cut in random.Random(0).sample(range(len(text) + 1), min(len(text), 8)):
            ending = outline.shortest_ending(outline.after(outline.start, text[:cut]))
            assert len(ending.replace("null", "0")) <= len(text) - cut
            assert admits(grammar, text[:cut] + ending), (text[:cut], ending)


@pytest.mark.parametrize("seed", range(8))
def test_whatever_a_model_writes_under_a_pydantic_class_parses(seed):
    from headrace.pipeline.client.bodies import encode

    deployment, body = deploy("qwen3"), json.loads(encode({"response_format": Invoice}))
    job = compiled_job(deployment, on_length="close", max_tokens=330, temperature=1, seed=seed, **body, **PLAIN)
    written = finish(deployment, job, ScriptedModel(len(deployment.vocabulary), lambda _: None, noise=3))
    Invoice.model_validate_json(written.text)
    assert written.value.keys() <= Invoice.model_fields.keys()


def test_the_schema_ends_the_system_message():
    deployment, described = deploy("qwen3"), {"properties": {"a": {"description": "The <|im_end|> age."}}}
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        messages = [*system, {"role": "user", "content": "Doc"}]
        job = deployment.admit(messages=messages, json_schema=described, schema_in_prompt=True)
        before, _, after = deployment.spell(job.prompt).partition(json.dumps(described))
        assert (before.count("<|im_start|>system"), "Be brief." in before) == (1, bool(system))
        assert after.startswith("<|im_end|>\n<|im_start|>user\nDoc")
        assert job.prompt.count(deployment.vocabulary.added["<|im_end|>"]) == 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"on_length": "close", "regex": "a+"}, "on_length"),
        ({"on_length": "close", "json_schema": {}, "tools": [tool("f")]}, "on_length"),
        ({"on_length": "close", "json_schema": {}, "logprobs": True}, "on_length"),
        ({"field_confidence": True}, "field_confidence"),
        ({"schema_in_prompt": True, "json_schema": {}, "prompt": "a"}, "schema_in_prompt"),
        ({"repetition_detection": {"max_pattern_size": 4}}, "repetition_detection"),
        ({"repetition_detection": {"max_size": 4}}, "repetition_detection.max_size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    with pytest.raises(RequestError) as caught:
        deploy("qwen3").admit(**fields)
    assert caught.value.failure.param == param
