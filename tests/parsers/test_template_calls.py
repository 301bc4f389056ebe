"""The makers' templates as the oracle for the tool formats: the calls that they write, and the format that is found."""

import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.parsers.output_format import resolve_output_format
from headrace.parsers.tool_formats import TOOL_FORMATS
from headrace.parsers.tool_writer import write_calls
from support.families import deploy
from support.templates import makers_source
from support.tool_formats import MODELS, turn_with
from support.turns import prepare, say, tool

TEMPLATES = {
    "gemma-4": ("gemma4", "gemma4"),
    "granite-3.3": ("granite3_3", "granite"),
    "kimi-k3": ("kimi_k3", "kimi_k3"),
    "minimax-m2": ("minimax_m2", "minimax_m2"),
    "ministral-3": ("mistral", "mistral"),
    "qwen3": ("qwen3", "hermes"),
    "qwen3.5": ("qwen3", "qwen3_xml"),
    "deepseek-v4": ("deepseek_v3", "deepseek_v4"),
    "deepseek-v4.1": ("deepseek_v3", "deepseek_v41"),
    "lfm2": ("deepseek_r1", "lfm2"),
    "lfm2.5": ("deepseek_r1", "lfm2"),
    "mistral-medium-3.5": ("mistral", "mistral"),
}
SHOW_NO_CALLS = {"granite-3.3", "lfm2"}
TOOLS = [tool("note", n={"type": "integer"}, tags={"type": "array"}, text={"type": "string"}), tool("stop")]
CALLS = [("note", {"n": 12, "tags": ["a", {"b": None}], "text": '12\n"é" it\'s {'}), ("stop", {})]
USER = {"role": "user", "content": "Hi"}
PAST = [
    {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
    for number, (name, arguments) in enumerate(CALLS)
]
LOOP = [
    USER,
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": PAST},
    *({"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in PAST),
]


def render(path, messages, **variables):
    variables |= {"bos_token": "", "eos_token": "", "add_generation_prompt": True}
    return render_jinja_template([messages], chat_template=makers_source(path), **variables)[0][0]


@pytest.mark.parametrize("path", TEMPLATES)
def test_the_formats_are_found_from_renderings(path):
    rendered = [render(path, [USER], thinking=on, enable_thinking=on) for on in (True, False)]
    rendered += [render(path, [USER], tools=TOOLS), render(path, LOOP, tools=TOOLS)]
    found = resolve_output_format(deploy(MODELS[TEMPLATES[path][1]]).vocabulary, rendered=rendered)
    assert (found.reasoning_name, found.tool_name) == TEMPLATES[path]


@pytest.mark.parametrize("path", [path for path in TEMPLATES if path not in SHOW_NO_CALLS])
def test_the_templates_calls_pass_the_grammar_and_equal_the_writers(path):
    name = TEMPLATES[path][1]
    model, format, text = deploy(MODELS[name]), TOOL_FORMATS[name], render(path, LOOP)
    ending = format.closer or format.after_call or "{}"
    written = text[text.index(format.opener) : text.rindex(ending) + len(ending)]
    if path == "gemma-4":  # Its template writes a null as Python does. Under the grammar a model can't.
        written = written.replace("None", "null")
    assert say(model, prepare(model, tools=TOOLS), turn_with(name, written)).calls == CALLS
    if name != "lfm2":  # Its templates differ in their quotes.
        assert re.sub(r"\n+", "\n", written) == write_calls(format, CALLS)
