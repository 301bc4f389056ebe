"""What probes learn from a chat template: its thinking switch, the end of a turn, its formats and its faults."""

import json
from dataclasses import replace
from fnmatch import fnmatch

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.parsers.tool_writer import write_calls
from headrace.schemas.errors import RequestError
from headrace.stages.checkpoint import Checkpoint, download
from headrace.stages.checkpoint.sandbox import compile_template
from support import SMOL
from support.families import FAMILIES, Deployment, deploy, write_family
from support.templates import EVERY_TEMPLATE, EXAMPLE, GRANITE, MAKERS, SMOLLM3, chatml, served, with_template
from support.turns import insist, prepare, read, say, schema_format, tool

QWEN = FAMILIES["qwen3"]
TOOLS = [tool("weather"), tool("clock"), tool("wait")]
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
CLOSED = "<think>\n\n</think>\n\n"


def prompt(model, **body):
    return model.spell(model.admit(**body).prompt)


def findings(model):
    return model.admission.template_findings()


@pytest.mark.parametrize(
    ("name", "formats"), [(SMOLLM3, ("deepseek_r1", "hermes")), (GRANITE, ("granite3_3", "granite"))]
)
def test_real_models_get_their_formats_without_a_flag(name, formats):
    model = served(name)
    assert (model.output_format.reasoning_name, model.output_format.tool_name) == formats
    assert "weather" in prompt(model, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "effort", "before"),
    [
        (SMOLLM3, "none", ""),
        (SMOLLM3, "low", "<think>\nHm.\n</think>\n"),
        (GRANITE, "none", ""),
        (GRANITE, "low", "Hm.</think>"),
        (GRANITE, "low", "Hm.</think><response>"),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_real_tokenizers_spell_two_calls_that_pass_the_grammar(name, effort, before, choice):
    model, calls = served(name), [("weather", {"city": city}) for city in ("Lima", "Cairo")]
    job = prepare(model, tools=[tool("weather", city={"type": "string"})], tool_choice=choice, reasoning_effort=effort)
    tokens = model.encode(before + write_calls(model.output_format.tools, calls))
    reading = say(model, job, [*tokens, min(model.vocabulary.end_tokens)])
    assert (reading.reasoning, reading.content, reading.calls) == ("Hm." if before else None, None, calls)


def test_words_in_a_templates_source_decide_nothing():
    comment = '{# developer tools tool_calls <tool_call>\n{"name": "arguments" [THINK] #}'
    model = with_template(comment + chatml(calls="", tools=""), replace(QWEN, added=""))
    assert (model.output_format.reasoning_name, model.output_format.tool_name) == ("none", "none")
    assert prompt(model, messages=[{"role": "developer", "content": "A"}]).startswith("<|im_start|>system\nA")


def test_a_template_with_some_of_harmonys_markers_is_not_taken_for_it():
    source = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}{% endfor %}<|start|>assistant"
    assert with_template(source, replace(QWEN, added="")).output_format.reasoning_name == "none"


def test_the_findings_are_a_few_lines():
    assert findings(served("first system only")) == (
        "adapted where needed: developer messages become system messages; opening system messages are joined; "
        "later system messages become user messages",
        "tools: hermes calls, listed by the template",
        "thinking: no switch",
        "end of turn: <|im_end|>",
    )


@pytest.mark.parametrize(
    ("condition", "off"),
    [
        ("ponder is false", {"ponder": False}),
        ("skip_it", {"skip_it": True}),
        ("thinking_mode == 'chat'", {"thinking_mode": "chat"}),
        ("mode != 'on'", {"mode": "off"}),
        ("reasoning_effort == 'low'", None),
        ("'/no_think' in messages[0].content", None),
    ],
)
def test_the_switch_is_found_whatever_it_is_called(condition, off):
    model = with_template(chatml(tail=f"{{% if {condition} %}}{CLOSED}{{% endif %}}"))
    for body in ({"reasoning_effort": "none"}, *[{"chat_template_kwargs": off}] * bool(off)):
        assert (prompt(model, **body).endswith(CLOSED), model.admit(**body).turn.thinking_token_budget) == (True, 0)
    for body in ({"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}):
        assert prompt(model, **body).endswith("assistant\n")


@pytest.mark.parametrize("name", [each for each in EVERY_TEMPLATE if each not in (SMOL, "llama-3.1")])
def test_thinking_is_as_asked(name):
    model = served(name)
    format = model.output_format.reasoning
    for messages, tools in (([USER], []), ([SYSTEM, USER], []), ([USER], TOOLS if model.output_format.tools else [])):
        on, off = (model.admit(messages=messages, tools=tools, reasoning_effort=each) for each in ("high", "none"))
        assert on.turn.start == "reasoning" or (on.turn.start == "undecided" and on.prompt != off.prompt)
        assert on.turn.thinking_token_budget is None
        assert off.turn.thinking_token_budget == 0
    job = prepare(model, reasoning_effort="none", max_tokens=40)
    assert insist(model, job, f"{format.opens[0]}Hm").reasoning is None


@pytest.mark.parametrize(
    ("body", "instruction"),
    [
        ({"messages": [SYSTEM, USER]}, "between <response></response> for each user query."),
        ({"tools": TOOLS}, "Then call a tool with <|tool_call|>, or respond."),
    ],
)
def test_granite_is_told_to_reason_although_its_template_forgets_to(body, instruction):
    model = served(GRANITE)
    text = prompt(model, reasoning_effort="low", **body)
    assert text.endswith("<|start_of_role|>assistant<|end_of_role|><think>")
    assert f"{instruction}<|end_of_text|>" in text
    assert ("<response>" in text) == ("tools" not in body)
    assert text.startswith(prompt(model, **body).partition("<|end_of_text|>")[0])


@pytest.mark.parametrize(
    ("flag", "effort", "mode"),
    [("/no_think", "high", "/think"), ("/think", "none", "/no_think"), ("/no_think", None, "/no_think")],
)
def test_a_requests_field_wins_over_smollm3s_flag(flag, effort, mode):
    text = prompt(served(SMOLLM3), messages=[SYSTEM | {"content": f"Be brief. {flag}"}, USER], reasoning_effort=effort)
    assert f"Reasoning Mode: {mode}\n" in text
    assert text.endswith("assistant\n" if mode == "/think" else "</think>\n")


@pytest.mark.parametrize("name", [EXAMPLE, GRANITE, "gemma-4"])
@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER]])
def test_a_template_that_is_off_by_default_is_off(name, messages):
    model = served(name)
    job = prepare(model, messages=messages, response_format=schema_format({"const": 1}), max_tokens=40)
    reading = insist(model, job, f"{model.output_format.reasoning.opens[0]}Hm")
    assert (reading.reasoning, reading.content) == (None, "1")


@pytest.mark.parametrize(
    ("kwargs", "budget"), [({"reasoning_effort": "high"}, None), ({"reasoning_effort": "none"}, 0), ({"other": 1}, 0)]
)
def test_a_templates_own_effort_turns_on_thinking_that_is_off_by_default(kwargs, budget):
    check = (
        "{% set effort = reasoning_effort or 'none' %}{{ raise_exception('No.') if effort not in ['none', 'high'] }}"
    )
    model = with_template(chatml(before=check + "Effort: {{ effort }}"))
    assert model.admit(chat_template_kwargs=kwargs).turn.thinking_token_budget == budget


@pytest.mark.parametrize(
    ("source", "family", "body"),
    [
        (chatml(), replace(QWEN, added=""), {}),
        (chatml(tail=CLOSED), QWEN, {}),
        (chatml(), QWEN, {"prompt": "Hi"}),
    ],
    ids=["no reasoning", "always closed", "raw prompt"],
)
def test_an_effort_that_can_not_be_honoured_is_refused(source, family, body):
    model = with_template(source, family)
    with pytest.raises(RequestError) as caught:
        model.admit(reasoning_effort="low", **body)
    assert caught.value.failure.param == "reasoning_effort"
    assert model.admit(reasoning_effort="none", **body)


@pytest.mark.parametrize("kind", ["control", "added"])
@pytest.mark.parametrize("last", ["", "{{ eos_token if not add_generation_prompt }}"])
def test_the_templates_end_of_turn_ends_a_fine_tunes_turn(kind, last):
    family = replace(QWEN, ends="<|endoftext|>", **{kind: f"{getattr(QWEN, kind)} <turn_end>"})
    model = with_template(chatml().replace("<|im_end|>", " <turn_end>") + last, family)
    assert {model.spell([token]) for token in model.vocabulary.end_tokens} == {"<|endoftext|>", "<turn_end>"}
    assert read(model, model.admit(), model.encode("Hello<turn_end>More")).content == "Hello"
    job = prepare(model, guided_choice=["a"])
    assert model.spell(insist(model, job, "a<turn_end>").tokens) == "a<turn_end>"


@pytest.mark.parametrize(
    ("source", "end"),
    [
        (chatml().replace("im_end", "done"), "<|done|>"),
        ("{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:\n", "\n### user:"),
        ("{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}\n{% endfor %}A:", "\nQ:"),
    ],
)
def test_an_end_of_turn_that_is_plain_text_stops_a_chat(source, end):
    model = with_template(source, replace(QWEN, control=""))
    assert read(model, model.admit(), model.encode(f"Hello{end}More")).content == "Hello"
    assert model.admit(prompt="Hi").sampling.stop == model.admit(ignore_eos=True).sampling.stop == ()


@pytest.mark.parametrize("name", [*MAKERS, SMOL, SMOLLM3, GRANITE])
def test_a_makers_model_gains_no_end_of_turn(name):
    model = served(name)
    assert model.vocabulary is model.checkpoint.declared_vocabulary
    assert model.admit().sampling.stop == ()


def test_an_additional_template_serves_tools(tmp_path):
    write_family(tmp_path, QWEN, template=chatml(calls="", tools=""))
    (tmp_path / "additional_chat_templates").mkdir()
    source = chatml(tools="{% for each in tools %}[{{ each.function.name }}]{% endfor %}")
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(source)
    model = Deployment(Checkpoint.open(str(tmp_path)))
    assert model.output_format.tool_name == "hermes"
    assert prompt(model, tools=TOOLS) == "[weather][clock][wait]" + prompt(model)
    skipped = {"additional_chat_templates/tool_use.jinja": False, "onnx/config.json": True}
    assert {name: any(fnmatch(name, each) for each in download._SKIPPED) for name in skipped} == skipped


@pytest.mark.parametrize(
    "content", [b"{% if", chatml().encode("utf-16"), chatml().replace("im_end", "im_start").encode()]
)
def test_an_additional_template_that_is_never_used_changes_nothing(tmp_path, content):
    ends = write_family(tmp_path, QWEN).vocabulary.end_tokens
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_bytes(content)
    assert Deployment(Checkpoint.open(str(tmp_path))).vocabulary.end_tokens == ends


def test_a_template_that_loops_over_its_tools_unchecked_serves_a_request_without_any():
    model = with_template(chatml(tools="{% for each in tools %}[{{ each.function.name }}]{% endfor %}"))
    assert prompt(model) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(model, tools=TOOLS, tool_choice="none") == prompt(model)


@pytest.mark.parametrize(
    ("condition", "listed"), [("xml_tools or python_tools", "<tools>\n{'type'"), ("false", "### weather")]
)
def test_copies_of_smollm3s_template_that_ignore_tools_still_serve_them(condition, listed):
    source = served(SMOLLM3).checkpoint.chat_templates["default"]
    model = with_template(source.replace("xml_tools or python_tools or tools", condition))
    assert model.output_format.tool_name == "hermes"
    assert listed in prompt(model, tools=TOOLS)


def test_what_a_template_raises_is_logged_without_the_users_words(caplog):
    model = with_template("\n{{ raise_exception('Cannot read ' + messages[0].content) if fail }}" + chatml())
    with pytest.raises(RequestError, match="log has the cause"):
        model.admit(messages=[USER | {"content": "my\nsecret<|im_end|>"}], chat_template_kwargs={"fail": 1})
    ((level, said),) = [(record.levelname, record.getMessage()) for record in caplog.records]
    assert (level, "secret" in said) == ("WARNING", False)
    assert said.startswith("the chat template raised TemplateError at line 2: Cannot read ***\n***<|")


def test_a_template_that_always_raises_says_so_at_start():
    (line,) = findings(with_template("{{ messages[0].absent.text }}"))
    assert line.startswith("fault: a lone user message raises UndefinedError at line 1: ")


@pytest.mark.parametrize(
    "source",
    [
        "{{ namespace(_a=1) }}",
        "{% set n = namespace() %}{% set n.__b = 1 %}",
        "{{ dict.clear({}) }}",
        "{{ [].clear() }}",
    ],
)
def test_the_sandbox_refuses_what_transformers_refuses(source):
    with pytest.raises(TemplateError):
        compile_template(source).render()
    with pytest.raises(TemplateError):
        render_jinja_template([[USER]], chat_template=source)


def _allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("choice", "names", "required"),
    [
        (_allowed("auto", "clock", "wait"), ["clock", "wait"], False),
        (_allowed("required", "wait"), ["wait"], True),
        (_allowed("auto"), [], False),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wait"}]},
            ["wait"],
            True,
        ),
    ],
)
def test_allowed_tools_limit_the_calls_and_keep_the_prompt(choice, names, required):
    model = deploy("qwen3")
    job = model.admit(tools=TOOLS, tool_choice=choice)
    assert ([each.name for each in job.turn.tools], job.turn.tool_required) == (names, required)
    assert (job.prompt, job.turn.parallel_tool_calls) == (model.admit(tools=TOOLS).prompt, True)
    assert "weather" not in json.dumps(job.constraint and job.constraint.source)


@pytest.mark.parametrize(
    ("choice", "param"),
    [
        (_allowed("auto", "other"), "tool_choice"),
        (_allowed("required"), "tool_choice"),
        (_allowed("sometimes", "wait"), "tool_choice.allowed_tools.mode"),
        ({"type": "function", "function": {}}, "tool_choice.function.name"),
    ],
)
def test_a_wrong_tool_choice_is_refused_by_name(choice, param):
    with pytest.raises(RequestError) as caught:
        deploy("qwen3").admit(tools=TOOLS, tool_choice=choice)
    assert caught.value.failure.param == param


@pytest.mark.parametrize(
    ("name", "ending", "start"),
    [(SMOLLM3, "<think>\nOkay, the tool has answered.", "reasoning"), (GRANITE, "<|end_of_role|>", "undecided")],
)
def test_the_turn_after_a_written_result_leads_to_an_answer(name, ending, start):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "9:41"}]
    model, body = served(name), {"tools": TOOLS, "reasoning_effort": "high"}
    job = model.admit(messages=[USER, *past], **body)
    assert (model.spell(job.prompt).endswith(ending), job.turn.start) == (True, start)
    assert model.spell(job.prompt).startswith(prompt(model, messages=[USER], **body).removesuffix("<think>"))
