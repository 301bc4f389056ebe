"""What the writer writes, the grammar accepts and the parser reads back, in every tool format."""

import json
import random

import jsonschema
import pytest

from headrace.parsers import ToolFormat, register
from headrace.parsers.detection import tool_candidates
from headrace.parsers.tool_calls import CallParser
from headrace.parsers.tool_formats import TOOL_FORMATS
from headrace.parsers.tool_writer import write_calls, write_result
from headrace.schemas.errors import RequestError
from headrace.schemas.turn import Tool
from support.families import Family, deploy
from support.tool_formats import MODELS, turn_with
from support.turns import generate, insist, prepare, read, say, tool

# In alphabetical order, which is the only one that Gemma's grammar allows.
PROPERTIES = {
    "a": {"type": "string"},
    "b-2": {"type": "integer"},
    "c": {"type": "number"},
    "d": {"type": "boolean"},
    "e": {"enum": ["7", "it's", "True"]},
    "f": {"type": "array", "items": {"type": ["string", "null"]}},
    "g": {"type": "object"},
}
TOOLS = [{"function": {"name": name, "parameters": {"properties": PROPERTIES}}} for name in ("get", "get.all")]
PIECES = [*"a7 \n\t\"'\\,:=(){}[]<>é🧭", "null", "True", "</", "<|", "\\n", "call:", ", get(", '{"name": "']
PLUGIN = {"name": "mine", "opener": "<run>", "before_name": "", "after_name": (" ",), "separator": "; ", "closer": "."}

every_format = pytest.mark.parametrize("name", MODELS)


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(6)))


def random_value(rng, depth=0):
    if depth < 2 and rng.random() < 0.4:
        values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return values if rng.random() < 0.5 else dict(zip("xy", values, strict=False))
    return rng.choice([random_text(rng), None, True, False, -3, 2.5e-8])


def random_calls(rng, most):
    def arguments():
        whole = {
            "a": random_text(rng),
            "b-2": rng.randrange(-99, 99),
            "c": rng.choice([0, -1.5, 1e22]),
            "d": rng.random() < 0.5,
            "e": rng.choice(PROPERTIES["e"]["enum"]),
            "f": [rng.choice([None, random_text(rng)]) for _ in range(rng.randrange(3))],
            "g": {"k": random_value(rng)},
        }
        return {key: value for key, value in whole.items() if rng.random() < 0.5}

    return [(rng.choice(["get", "get.all"]), arguments()) for _ in range(rng.randint(1, most))]


def parse(format, pieces):
    parser, calls = CallParser(format, [Tool(**each["function"], param="") for each in TOOLS]), []
    for called, arguments in (found for piece in pieces for found in parser.feed(piece)):
        calls += [[called, ""]] if called else []
        calls[-1][1] += arguments
    assert parser.whole
    return [(called, json.loads(arguments)) for called, arguments in calls]


def test_every_built_in_format_is_covered():
    assert MODELS.keys() == TOOL_FORMATS.keys()


@every_format
def test_written_calls_are_read_back_however_the_text_is_cut(name):
    format, rng = TOOL_FORMATS[name], random.Random(name)
    for _ in range(150):
        calls = random_calls(rng, 3 if format.parallel else 1)
        text = write_calls(format, calls)
        cut = rng.randrange(len(text))
        assert parse(format, text) == parse(format, [text]) == parse(format, [text[:cut], text[cut:]]) == calls, text


@every_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_written_calls_pass_the_grammar(name, choice):
    model, format, rng = deploy(MODELS[name]), TOOL_FORMATS[name], random.Random(name + choice)
    job, before = prepare(model, tools=TOOLS, tool_choice=choice), "On it." * (choice == "auto")
    for _ in range(4):
        calls = random_calls(rng, 3 if format.parallel else 1)
        reading = say(model, job, turn_with(name, write_calls(format, calls), before))
        assert (reading.reasoning, reading.content or "", reading.finish_reason) == ("Hm", before, "tool_calls")
        assert reading.calls == calls
        assert read(model, job, reading.tokens, cuts=[]) == reading


@every_format
@pytest.mark.parametrize(
    "body",
    [{"parallel_tool_calls": False}, {"tool_choice": {"type": "function", "function": {"name": "get"}}}],
    ids=str,
)
def test_a_second_call_is_masked_where_one_is_allowed(name, body):
    model, format = deploy(MODELS[name]), TOOL_FORMATS[name]
    job = prepare(model, tools=TOOLS, **body)
    assert say(model, job, turn_with(name, write_calls(format, [("get", {})]))).calls == [("get", {})]
    with pytest.raises(AssertionError, match="is masked"):
        say(model, job, turn_with(name, write_calls(format, [("get", {})] * 2)))


@every_format
def test_whatever_the_grammar_allows_is_read_as_valid_arguments(name):
    """The model follows a valid turn, but strays from it at random."""
    model, format, rng = deploy(MODELS[name]), TOOL_FORMATS[name], random.Random(name)
    job = prepare(model, tools=TOOLS, tool_choice="required", thinking_token_budget=8, max_tokens=500)
    whole = 0
    for _ in range(6):
        script, at = model.encode(turn_with(name, write_calls(format, random_calls(rng, 1)))), [0]

        def choose(legal, script=script, at=at):
            ahead = (index for index in range(at[0], len(script)) if legal[script[index]])
            if rng.random() < 0.06 or (index := next(ahead, None)) is None:
                ends = [token for token in model.vocabulary.end_tokens if legal[token]]
                return rng.choice(ends or legal.nonzero()[0].tolist())
            at[0] = index + 1
            return script[index]

        reading = generate(model, job, choose)
        whole += reading.finish_reason == "tool_calls"
        for _, arguments in reading.calls if reading.finish_reason == "tool_calls" else ():
            jsonschema.validate(arguments, {"properties": PROPERTIES, "additionalProperties": False})
    assert whole


@pytest.mark.parametrize("name", ["granite", "gemma4", "mistral", "deepseek_v4", "lfm2", "minimax_m2"])
def test_a_call_ends_reasoning_and_its_string_streams(name):
    model, format = deploy(MODELS[name]), TOOL_FORMATS[name]
    text = write_calls(format, [("get", {"a": "long text"})])
    # The opener is encoded alone, since a token that holds its end and more is masked inside reasoning.
    tokens = model.encode(MODELS[name].thought.partition("{}")[0] + "Hm" + format.opener)
    tokens += model.encode(text.removeprefix(format.opener) + "<|im_end|>")
    job = prepare(model, tools=TOOLS)
    reading = say(model, job, tokens)
    assert (reading.reasoning, reading.causes, reading.calls) == ("Hm", ["implicit"], [("get", {"a": "long text"})])
    cut = read(model, job, tokens[: tokens.index(model.encode("x")[0])], ending="length")
    assert cut.message.tool_calls[0].function.arguments == '{"a": "long te'


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("granite", '<tool_call>[{"name": "get", "arguments": {"d": true}}]', {"d": True}),
        (
            "gemma4",
            '<|tool_call>call:get{ a : <|"|>"\\<|"|> , g:{k:[1, {}]} }<tool_call|>',
            {"a": '"\\', "g": {"k": [1, {}]}},
        ),
        (
            "lfm2",
            """<|tool_call_start|>[get(a='"\\'\\n', e='it\\'s', g={'k': [None, true]})]<|tool_call_end|>""",
            {"a": "\"'\n", "e": "it's", "g": {"k": [None, True]}},
        ),
        ("lfm2", "<|tool_call_start|>[get(a='if x:\n\tgo')]<|tool_call_end|>", {"a": "if x:\n\tgo"}),
        (
            "deepseek_v4",
            '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get">\n<｜DSML｜parameter name="a" string="true">7'
            '</｜DSML｜parameter>\n<｜DSML｜parameter name="c" string="false">7</｜DSML｜parameter>\n'
            "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
            {"a": "7", "c": 7},
        ),
    ],
)
def test_other_spellings_of_a_call(name, text, arguments):
    model = deploy(MODELS[name])
    reading = say(model, prepare(model, tools=TOOLS), turn_with(name, text))
    assert (reading.content, reading.calls) == (None, [("get", arguments)])


def test_gemma_writes_keys_in_its_templates_order():
    model, calls = deploy(MODELS["gemma4"]), [("f", {"Z": 1, "a": 2})]
    text = write_calls(TOOL_FORMATS["gemma4"], calls)
    assert text == "<|tool_call>call:f{a:2,Z:1}<tool_call|>"
    assert say(model, prepare(model, tools=[tool("f", Z={}, a={})]), turn_with("gemma4", text)).calls == calls


@pytest.mark.parametrize(
    ("name", "properties"),
    [
        ("gemma4", {"a": {"properties": {"x:y": {}}}}),
        ("gemma4", {"}": {}}),
        ("lfm2", {"a=b": {}}),
        ("lfm2", {" a": {}}),
        ("deepseek_v4", {'a"': {}}),
    ],
)
def test_a_name_that_could_not_be_read_back_is_refused(name, properties):
    with pytest.raises(RequestError, match="a parameter's name can't"):
        deploy(MODELS[name]).admit(tools=[tool("f", **properties)])


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("parameters", "allowed"),
    [
        ({"type": "object", "properties": {}}, False),
        ({"type": "object", "properties": {}, "required": [], "title": "Nothing"}, False),
        ({"type": "object"}, False),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {}}}}, False),
        ({"type": "object", "properties": {}, "additionalProperties": True}, True),
    ],
    ids=str,
)
def test_a_tool_that_lists_no_parameters_gets_no_arguments(name, parameters, allowed):
    model, format = deploy(MODELS[name]), TOOL_FORMATS[name]
    job = prepare(model, tools=[{"function": {"name": "now", "parameters": parameters}}], tool_choice="required")
    [call] = say(model, job, turn_with(name, write_calls(format, [("now", {})]))).message.tool_calls
    assert call.function.arguments == "{}"
    invented = turn_with(name, write_calls(format, [("now", {"zone": "UTC"})]))
    if allowed:
        assert say(model, job, invented).calls == [("now", {"zone": "UTC"})]
    else:
        with pytest.raises(AssertionError, match="is masked"):
            say(model, job, invented)


def test_a_nested_object_is_closed_only_if_it_has_properties():
    model, format = deploy(MODELS["hermes"]), TOOL_FORMATS["hermes"]
    job = prepare(model, tools=[tool("f", free={"type": "object"}, empty={"type": "object", "properties": {}})])
    script = turn_with("hermes", write_calls(format, [("f", {"free": {"k": 1}, "empty": {"k": 1}})]))
    assert insist(model, job, script).calls == [("f", {"free": {"k": 1}, "empty": {}})]


@pytest.mark.parametrize("name", [name for name in MODELS if TOOL_FORMATS[name].opener])
def test_a_format_is_found_from_a_call_that_is_written_in_it(name):
    text = write_calls(TOOL_FORMATS[name], [("get", {"a": "b"})])
    assert next(tool_candidates(deploy("deepseek_r1").vocabulary, text)) == name


def test_a_result_may_name_its_tool():
    text = write_result(TOOL_FORMATS["gemma4"], "get", "{name}")
    assert text == '<|tool_response>response:get{value:<|"|>{name}<|"|>}<tool_response|>'


@pytest.fixture
def plugin():
    register(format := ToolFormat(**PLUGIN))
    yield format
    del TOOL_FORMATS["mine"]


def test_a_plugins_format_is_found_constrained_and_read(plugin):
    model, calls = deploy(Family("none", "", "mine")), [("get", {"a": "; "}), ("get.all", {})]
    text = write_calls(plugin, calls)
    assert text == '<run>get {"a": "; "}; get.all {}.'
    assert say(model, prepare(model, tools=TOOLS), text + "<|im_end|>").calls == calls
    assert next(tool_candidates(model.vocabulary, text)) == "mine"


@pytest.mark.parametrize(
    "change",
    [
        {"name": "a b"},
        {"opener": ""},
        {"after_name": " "},
        {"after_name": ("x",)},
        {"after_name": ()},
        {"separator": None},
        {"closer": 1},
        {"repeats_opener": True},
    ],
    ids=str,
)
def test_a_tool_format_that_could_not_work_is_refused(change):
    with pytest.raises(ValueError, match=r"name is|must|need"):
        ToolFormat(**PLUGIN | change)
