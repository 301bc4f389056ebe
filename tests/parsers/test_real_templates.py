"""The makers' own chat templates: render a turn, parse it, and get the turn back."""

import json
import re
from dataclasses import replace

import pytest

from headrace.parsers.dialect import resolve_dialect
from headrace.schemas.errors import RequestError
from support import shared_data
from support.families import FAMILIES, Deployment, deploy
from support.turns import prepare, read, say, tool

# For each template: the family whose tokenizer it takes, its end token, and what release 1's `auto` chose.
TEMPLATES = {
    "deepseek-r1": ("deepseek_r1", "<｜end▁of▁sentence｜>", "deepseek_r1", "none"),
    "deepseek-r1-0528": ("deepseek_r1", "<｜end▁of▁sentence｜>", "deepseek_r1", "none"),
    "deepseek-v3.1": ("deepseek_v3", "<｜end▁of▁sentence｜>", "deepseek_v3", "deepseek_v31"),
    "gemma-4": ("gemma4", "<turn|>", "gemma4", "none"),
    "glm-4.5": ("glm45", "<|user|> <|observation|>", "glm45", "glm45"),
    "glm-4.7": ("glm45", "<|user|> <|observation|>", "glm45", "glm45"),
    "gpt-oss": ("openai_gptoss", "<|return|> <|call|>", "openai_gptoss", "openai"),
    "granite-3.3": ("granite3_3", "<|end_of_text|>", "granite3_3", "none"),
    "kimi-k2-thinking": ("kimi_k2", "<|im_end|>", "kimi_k2", "kimi_k2"),
    "kimi-k3": ("kimi_k3", "<|end_of_msg|>", "kimi_k3", "kimi_k3"),
    "llama-3.1": ("granite", "<|eot_id|>", "none", "llama3_json"),
    "minimax-m2": ("minimax_m2", "[e~[", "minimax_m2", "none"),
    "minimax-m3": ("minimax_m3", "[e~[", "minimax_m3", "none"),
    "ministral-3": ("mistral", "</s>", "mistral", "none"),
    "olmo3-think": ("olmo3", "<|im_end|>", "olmo3", "none"),
    "qwen3": ("qwen3", "<|im_end|>", "qwen3", "hermes"),
    "qwen3-thinking": ("qwen3", "<|im_end|>", "qwen3", "hermes"),
    "qwen3.5": ("qwen3", "<|im_end|>", "qwen3", "qwen3_xml"),
    "seed-oss": ("seed_oss", "<seed:eos>", "seed_oss", "none"),
    "step-3.5": ("step3p5", "<|im_end|>", "step3p5", "qwen3_xml"),
}
# The tool formats that `auto` has found since. `test_template_calls.py` tests their calls.
NEW_FORMATS = {"gemma-4": "gemma4", "granite-3.3": "granite", "minimax-m2": "minimax_m2", "ministral-3": "mistral"}
WITH_TOOLS = [name for name, row in TEMPLATES.items() if row[3] != "none"]
USER = {"role": "user", "content": "Is </think> or <think> or <|close|>think<|sep|> a word?"}
THOUGHT, ANSWER = "Let me see.\nIt is not.", "No, it is markup."
TOOLS = [
    tool("note", text={"type": "string"}, n={"type": "integer"}, tags={"type": "array"}, urgent={"type": "boolean"})
]
ARGUMENTS = {"text": '12\n"é" {', "n": 12, "tags": ["a", 1], "urgent": True}
CALL = {"id": "call_1", "type": "function", "function": {"name": "note", "arguments": json.dumps(ARGUMENTS)}}


def source_of(name):
    return shared_data(f"templates/{name}.jinja").read_text()


def serve(name):
    family, ends, reasoning, tools = TEMPLATES[name]
    return deploy(replace(FAMILIES[family], ends=ends, reasoning=reasoning, tools=tools), source_of(name))


def written_turn(model, name, assistant, **body):
    """The tokens that the template writes for `assistant`, from the end of the prompt up to the end token."""
    ends = TEMPLATES[name][1].split()
    prompt = model.spell(model.admit(messages=[USER], **body).prompt)
    # Closing the prompt's last turn with a result keeps the reasoning in every template that ever shows it.
    result = [{"role": "tool", "tool_call_id": "call_1", "content": "RESULT"}] if "tool_calls" in assistant else []
    whole = model.spell(model.admit(messages=[USER, assistant, *result], **body).prompt)
    shared = next((at for at, pair in enumerate(zip(prompt, whole, strict=False)) if len(set(pair)) > 1), len(prompt))
    assert not prompt[shared:].strip(), (prompt[-80:], whole[shared - 40 :])
    turn = re.split("|".join(map(re.escape, [*ends, "<|assistant|>"])), whole[shared:])[0]
    return model.encode(turn + ends[-1])


@pytest.mark.parametrize("name", TEMPLATES)
def test_auto_chooses_the_family(name):
    reasoning, tools = TEMPLATES[name][2:]
    found = Deployment(serve(name).checkpoint).output_format
    assert (found.reasoning_name, found.tool_name) == (reasoning, NEW_FORMATS.get(name, tools))
    by_source = resolve_dialect(serve(name).vocabulary, source_of(name))
    assert (by_source.reasoning_name, by_source.tool_name) == (reasoning, tools)


# The rest never show a finished turn's reasoning, or show it only beside a call.
_SHOW_REASONING = ["glm-4.5", "glm-4.7", "kimi-k3", "minimax-m2", "minimax-m3", "ministral-3", "qwen3"]
_SHOW_REASONING += ["qwen3-thinking", "qwen3.5", "seed-oss", "step-3.5"]


@pytest.mark.parametrize("name", _SHOW_REASONING)
def test_a_reasoned_answer_comes_back(name):
    model = serve(name)
    tokens = written_turn(model, name, {"role": "assistant", "reasoning": THOUGHT, "content": ANSWER})
    reading = read(model, model.admit(messages=[USER]), tokens)
    assert (reading.reasoning, reading.content, reading.causes) == (THOUGHT, ANSWER, ["marker"])


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {*_SHOW_REASONING, "llama-3.1"}))
def test_a_turn_that_no_template_shows_is_read_after_the_real_prompt(name):
    model, family = serve(name), FAMILIES[TEMPLATES[name][0]]
    job = model.admit(messages=[USER], reasoning_effort="high")
    opener = model.output_format.reasoning.opens[0] if job.turn.start == "undecided" else ""
    text = (
        opener + THOUGHT + family.thought.partition("{}")[2] + ANSWER + family.wrap_up + TEMPLATES[name][1].split()[0]
    )
    reading = read(model, job, model.encode(text))
    assert (reading.reasoning, reading.content) == (THOUGHT, ANSWER)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_comes_back_and_passes_the_grammar(name):
    model = serve(name)
    reasons = name not in ("llama-3.1", "deepseek-v3.1")
    assistant = {"role": "assistant", "reasoning": THOUGHT if reasons else None, "tool_calls": [CALL]}
    tokens = written_turn(model, name, assistant, tools=TOOLS)
    assert read(model, model.admit(messages=[USER], tools=TOOLS), tokens).calls == [("note", ARGUMENTS)]
    # Some templates write a past boolean as Python does. A model under the grammar writes JSON.
    text = model.spell(tokens).replace("\nTrue\n", "\ntrue\n")
    reading = say(model, prepare(model, messages=[USER], tools=TOOLS), text)
    assert (reading.reasoning, reading.content) == (THOUGHT if reasons else None, None)
    assert (reading.calls, reading.finish_reason) == ([("note", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_parallel_results_follow_the_order_of_their_calls(name):
    calls = [{"id": each, "function": {"name": f"get_{each}", "arguments": "{}"}} for each in ("one", "two")]
    results = [{"role": "tool", "tool_call_id": each, "content": f"RESULT_{each}"} for each in ("two", "one")]
    assistant = {"role": "assistant", "content": "On it.", "reasoning": "Hm", "tool_calls": calls}
    model = serve(name)
    text = model.spell(model.admit(messages=[USER, assistant, *results]).prompt)
    assert text.index("get_one") < text.index("get_two") < text.index("RESULT_two")
    assert text.index("RESULT_one") < text.index("RESULT_two")


def test_gemma_shows_reasoning_beside_a_call():
    model = serve("gemma-4")
    assistant = {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [CALL]}
    tokens = written_turn(model, "gemma-4", assistant, reasoning_effort="high")
    assert read(model, model.admit(messages=[USER], reasoning_effort="high"), tokens).reasoning == THOUGHT


@pytest.mark.parametrize(
    ("name", "default", "on", "off"),
    [
        ("deepseek-r1", "reasoning", "reasoning", "reasoning"),
        ("deepseek-r1-0528", "undecided", "reasoning", "undecided"),
        ("deepseek-v3.1", "closed", "reasoning", "closed"),
        ("gemma-4", "undecided", "undecided", "undecided"),
        ("glm-4.5", "undecided", "undecided", "closed"),
        ("glm-4.7", "reasoning", "reasoning", "closed"),
        ("gpt-oss", "undecided", "undecided", "undecided"),
        ("granite-3.3", "undecided", "undecided", "undecided"),
        ("kimi-k3", "reasoning", "reasoning", "answer"),
        ("minimax-m3", "undecided", "reasoning", "closed"),
        ("ministral-3", "undecided", "reasoning", "undecided"),
        ("olmo3-think", "reasoning", "reasoning", "reasoning"),
        ("qwen3", "undecided", "undecided", "answer"),
        ("qwen3.5", "reasoning", "reasoning", "answer"),
        ("seed-oss", "undecided", "undecided", "closed"),
    ],
)
def test_the_prompt_alone_gives_the_start(name, default, on, off):
    model = serve(name)
    earlier = [USER, {"role": "assistant", "reasoning": THOUGHT, "content": ANSWER}, USER]
    for effort, start in ((None, default), ("medium", on), ("none", off)):
        assert model.admit(messages=earlier, reasoning_effort=effort).turn.start == start


@pytest.mark.parametrize("name", ["deepseek-r1", "deepseek-r1-0528"])
def test_a_template_that_never_lists_tools_refuses_them(name):
    with pytest.raises(RequestError, match="no place for tools"):
        serve(name).admit(tools=TOOLS)


def test_deepseek_v31_finds_its_tools_after_the_system_message():
    model = serve("deepseek-v3.1")
    text = model.spell(model.admit(messages=[{"role": "system", "content": "Be brief."}, USER], tools=TOOLS).prompt)
    assert text.startswith("Be brief.\n\n## Tools\n")
    assert text.index(json.dumps(TOOLS[0]["function"]["parameters"])) < text.index("<｜User｜>")


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize(
    "parameters",
    [
        None,
        {"type": "object"},
        {"properties": {"a": {}, "b": True, "c": {"type": ["string", "null"]}, "d": {"type": "array"}}},
        {"properties": {"a": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": "null"}]}}, "$defs": {"b": {"enum": [1, "c"]}}},
    ],
    ids=["none", "bare", "loose", "pydantic"],
)
def test_a_sparely_described_tool_is_listed(name, parameters):
    model = serve(name)
    job = model.admit(tools=[{"function": {"name": "look_up", "parameters": parameters}}])
    assert "look_up" in model.spell(job.prompt)
