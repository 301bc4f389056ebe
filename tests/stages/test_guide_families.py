"""Every family's turn, token by token through the real masks."""

import copy
import json
import random
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from headrace.stages.decode.guidance.masks import marker_masks
from support.families import FAMILIES, VOCABULARY_SIZE, deploy
from support.turns import generate, insist, legal_next, open_guide, prepare, read, say, schema_format, tool

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
JSON = {"response_format": schema_format(SCHEMA)}
TOOLS = [tool("note", text={"type": "string"}, n={"type": "integer"}), tool("note_all")]
TRICKY = 'a </tool_call> "b" }\\ 🧭'
ARGUMENTS = json.dumps({"text": TRICKY, "n": 7}, ensure_ascii=False)

_HERMES = f'<tool_call>\n{{"name": "note", "arguments": {ARGUMENTS}}}\n</tool_call>'
_HERMES_TWO = f'{_HERMES}\n<tool_call>\n{{"name": "note_all", "arguments": {{}}}}\n</tool_call><|im_end|>'
# For each family with tools: how it leads from the answer's start into calls, and the calls.
CALLS = {
    "qwen3": _HERMES_TWO,
    "olmo3": _HERMES_TWO,
    "step3p5": (
        f"<tool_call>\n<function=note>\n<parameter=text>\n{TRICKY}\n</parameter>\n<parameter=n>\n7\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=note_all>\n</function>\n</tool_call><|im_end|>"
    ),
    "glm45": (
        f"<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>{TRICKY}</arg_value>\n<arg_key>n</arg_key>\n"
        "<arg_value>7</arg_value>\n</tool_call>\n<tool_call>note_all</tool_call><|im_end|>"
    ),
    "deepseek_v3": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>note_all<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜><|im_end|>"
    ),
    "kimi_k2": (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|><|tool_call_begin|>functions.note_all:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|><|im_end|>"
    ),
    "kimi_k3": (
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="note" index="1"<|sep|>'
        f'<|open|>argument key="text" type="string"<|sep|>{TRICKY}<|close|>argument<|sep|>'
        '<|open|>argument key="n" type="number"<|sep|>7<|close|>argument<|sep|><|close|>call<|sep|>'
        '<|open|>call tool="note_all" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
        "<|close|>message<|sep|><|end_of_msg|>"
    ),
    "openai_gptoss": (
        f"<|end|><|start|>assistant to=functions.note<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
    ),
    "granite": f'{{"name": "note", "parameters": {ARGUMENTS}}}<|im_end|>',
}
NOTE, NOTE_ALL = ("note", {"text": TRICKY, "n": 7}), ("note_all", {})

every_family = pytest.mark.parametrize("name", FAMILIES)
with_tools = pytest.mark.parametrize("name", CALLS)


def expected_calls(name):
    return [NOTE, NOTE_ALL] if deploy(name).output_format.tools.parallel else [NOTE]


@every_family
@pytest.mark.parametrize("body", [{}, JSON], ids=["free", "constrained"])
def test_reasoning_then_answer(name, body):
    model = deploy(name)
    reading = say(model, prepare(model, **body), FAMILIES[name].transcript("Hm, {so}.", '{"ok": true}'))
    assert (reading.reasoning, reading.content) == ("Hm, {so}.", '{"ok": true}')
    assert (reading.causes, reading.finish_reason) == (["marker"], "stop")


@every_family
def test_a_model_that_would_rather_stop_still_answers(name):
    model = deploy(name)
    thought = FAMILIES[name].thought.partition("{}")[0] + "Hm"
    job = prepare(model, **JSON, thinking_token_budget=12)
    reading = insist(model, job, thought + FAMILIES[name].ends.split()[0])
    jsonschema.validate(json.loads(reading.content), SCHEMA)
    assert (reading.causes, reading.reasoning_tokens) == (["budget"], 12)


@every_family
def test_min_answer_tokens_are_kept_out_of_max_tokens(name):
    model = deploy(name)
    endless = FAMILIES[name].thought.partition("{}")[0] + "x" * 200
    reading = insist(model, prepare(model, max_tokens=90, min_answer_tokens=9), endless)
    assert (reading.content, reading.causes, reading.finish_reason) == ("x" * 9, ["budget"], "length")


@every_family
def test_endless_thought_leaves_an_answer_by_default(name):
    model = deploy(name)
    endless = FAMILIES[name].thought.partition("{}")[0] + "x" * 200
    reading = insist(model, prepare(model, max_tokens=100, **JSON), endless)
    assert (reading.causes, reading.finish_reason) == (["budget"], "stop")
    jsonschema.validate(json.loads(reading.content), SCHEMA)


@every_family
def test_marker_masks_equal_those_from_the_whole_vocabulary(name):
    for tools in (False, True):
        table = deploy(name).output_format.table(gated=True, tools=tools)
        slow = copy.copy(table)
        slow.near_markers = [(token, table.alphabet.of_token(token)) for token in range(VOCABULARY_SIZE)]
        for rules in table.rules.values():
            for held in {marker[:end] for marker in rules.edges for end in range(len(marker))}:
                assert np.array_equal(marker_masks(table, rules, held), marker_masks(slow, rules, held))


@every_family
def test_a_budget_anywhere_closes_reasoning_once(name):
    model, family = deploy(name), FAMILIES[name]
    script = model.encode(family.thought.format("a🧭b"))
    close = model.output_format.reasoning.closes[0]
    for budget in range(len(script) + 1):
        guide, tokens = open_guide(model, job := prepare(model, thinking_token_budget=budget)), []
        while not (ended := guide.take_transitions()):
            tokens.append(int(legal_next(model, guide).argmax()) if guide.masked else script[len(tokens)])
            guide.advance(tokens[-1])
        reading = read(model, job, tokens)
        assert ended[0].reasoning_tokens <= budget
        assert "a🧭b".startswith(reading.reasoning or "")
        assert model.spell(tokens).count(close) == 1


@every_family
@pytest.mark.parametrize("extra", [{}, {"ignore_eos": True}, {"min_tokens": 150}, {"stop": ["o", "}"]}], ids=str)
def test_no_random_model_escapes_the_constraint(name, extra):
    """The model mixes its family's transcript with noise, so that it keeps starting markers and leaving them."""
    model, rng = deploy(name), random.Random(name)
    script = model.encode(FAMILIES[name].transcript("Hm", '{"ok": true}'))
    job = prepare(model, **JSON, max_tokens=400, thinking_token_budget=30, **extra)
    for _ in range(8):
        reading = generate(model, job, noisy(script, rng))
        assert reading.finish_reason == "stop"
        jsonschema.validate(json.loads(reading.content), SCHEMA)


def noisy(script, rng, noise=0.15):
    following = {}
    for token, then in pairwise([None, *script]):
        following.setdefault(token, []).append(then)
    last = [None]

    def choose(legal):
        likely = [token for token in following.get(last[0], script) if legal[token]]
        last[0] = rng.choice(likely if likely and rng.random() > noise else legal.nonzero()[0].tolist())
        return last[0]

    return choose


@with_tools
@pytest.mark.parametrize(
    "body", [{}, {"tool_choice": "required"}, JSON], ids=["auto", "required", "beside a response format"]
)
def test_calls(name, body):
    model = deploy(name)
    job = prepare(model, tools=TOOLS, **body)
    reading = say(model, job, FAMILIES[name].thought.format("Hm") + CALLS[name])
    assert (reading.reasoning, reading.content, reading.finish_reason) == ("Hm", None, "tool_calls")
    assert reading.calls == expected_calls(name)


@with_tools
def test_text_then_calls_cut_anywhere(name):
    model = deploy(name)
    job = prepare(model, tools=TOOLS, stop=["note", "🧭"])
    reading = say(model, job, FAMILIES[name].thought.format("Hm") + "On it.\n" + CALLS[name])
    assert (reading.content, reading.calls) == ("On it.", expected_calls(name))
    for cut in range(len(reading.tokens) + 1):
        assert read(model, job, reading.tokens, cuts=[cut]) == reading


@with_tools
@pytest.mark.parametrize("body", [{}, JSON], ids=["free", "constrained"])
def test_tools_leave_room_for_an_answer(name, body):
    model = deploy(name)
    reading = say(model, prepare(model, tools=TOOLS, **body), FAMILIES[name].transcript("Hm", '{"ok": true}'))
    assert (reading.content, reading.calls, reading.finish_reason) == ('{"ok": true}', [], "stop")


@with_tools
def test_a_call_cut_by_max_tokens_is_not_reported_as_whole(name):
    model = deploy(name)
    script = model.encode(FAMILIES[name].thought.format("Hm") + CALLS[name])
    job = model.admit(tools=TOOLS)
    for limit in range(1, len(script) + 1):
        short = job.model_copy(update={"sampling": job.sampling.model_copy(update={"max_tokens": limit})})
        guide = open_guide(model, short)
        for token in script[:limit]:
            guide.advance(token)
        reading = read(model, short, script[:limit], cuts=[], ending=guide.finish)
        assert reading.finish_reason == ("tool_calls" if limit == len(script) else "length")
        assert not reading.content or not any(text in reading.content for text in model.vocabulary.added)


def test_a_required_call_that_is_cut_in_its_opener_is_no_content():
    model = deploy("olmo3")
    reading = read(model, model.admit(tools=TOOLS, tool_choice="required"), model.encode("Hm</think>\n<tool_c"))
    assert (reading.reasoning, reading.content) == ("Hm", "")


@with_tools
def test_a_named_choice_calls_that_tool_once(name):
    model, rng = deploy(name), random.Random(name)
    tools = [*TOOLS, tool("lock", door={"enum": ["front", "7"]}, firmly={"type": "boolean"})]
    choice = {"type": "function", "function": {"name": "lock"}}
    job = prepare(model, tools=tools, tool_choice=choice, thinking_token_budget=20, max_tokens=2000)
    script = model.encode(FAMILIES[name].thought.format("Hm") + CALLS[name])
    for _ in range(8):
        reading = generate(model, job, noisy(script, rng))
        [(called, arguments)] = reading.calls
        assert (called, reading.content, reading.finish_reason) == ("lock", None, "tool_calls")
        jsonschema.validate(arguments, tools[-1]["function"]["parameters"])


@pytest.mark.parametrize("name", ["qwen3", "olmo3", "step3p5", "glm45", "deepseek_v3", "kimi_k2", "openai_gptoss"])
def test_a_call_ends_reasoning_and_no_budget_cuts_into_it(name):
    model = deploy(name)
    # One byte at a time where the opener is plain text: a token that holds its end and more is masked.
    opener, after = model.output_format.tools.opener, CALLS[name].removeprefix(model.output_format.tools.opener)
    script = model.encode(FAMILIES[name].thought.partition("{}")[0] + "abc" + opener) + model.encode(after)
    for budget in (16, 17, 30):
        reading = say(model, prepare(model, tools=TOOLS, thinking_token_budget=budget), script)
        assert (reading.reasoning, reading.causes, reading.calls) == ("abc", ["implicit"], expected_calls(name))


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.note <|constrain|>json",
        "<|channel|>commentary to=functions.note<|constrain|>json",
        " to=functions.note<|channel|>commentary <|constrain|>json",
        " to=functions.note<|channel|>commentary json",
    ],
)
@pytest.mark.parametrize("thought", ["", "<|channel|>analysis<|message|>set to=1<|end|><|start|>assistant"])
def test_every_harmony_call_header(thought, header):
    model = deploy("openai_gptoss")
    reading = say(model, prepare(model, tools=TOOLS), f"{thought}{header}<|message|>{ARGUMENTS}<|call|>")
    assert (reading.reasoning, reading.calls) == ("set to=1" if thought else None, [NOTE])
