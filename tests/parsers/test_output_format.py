import pytest

from headrace import parsers
from headrace.parsers import ReasoningFormat, register
from headrace.parsers.formats import REASONING_FORMATS
from headrace.parsers.output_format import check_parser_names, resolve_output_format
from headrace.schemas.errors import SetupError
from headrace.stages.admission import rendered_probes
from support.families import FAMILIES, Deployment, Family, deploy
from support.grammars import BYTES, compiled, legal_tokens
from support.turns import insist, prepare, read

MINE = ReasoningFormat(name="mine", open="<plan>", close="</plan>")


@pytest.fixture
def registry():
    before = dict(REASONING_FORMATS)
    yield REASONING_FORMATS
    REASONING_FORMATS.clear()
    REASONING_FORMATS.update(before)


def test_a_plugin_sees_three_names():
    assert parsers.__all__ == ["ReasoningFormat", "ToolFormat", "register"]


def test_the_import_paths_and_keywords_of_release_1_still_work():
    from headrace.parsers.dialect import Dialect, resolve_dialect
    from headrace.stages.compile.matchers import Matchers

    resolved = resolve_dialect(vocabulary=BYTES, chat_template=None, reasoning_parser="qwen3", tool_call_parser="none")
    built = Dialect(vocabulary=BYTES, reasoning=REASONING_FORMATS["qwen3"], tools=None)
    assert isinstance(resolved, Dialect)
    assert (resolved.reasoning_name, resolved.fingerprint) == ("qwen3", built.fingerprint)
    assert legal_tokens(Matchers(vocabulary=BYTES).open(grammar=compiled(["a", "b"], "choice"))) == [*b"ab"]


def test_the_tests_cover_every_built_in_format():
    assert FAMILIES.keys() == REASONING_FORMATS.keys()


def test_a_plugin_gets_budgets_and_constraints(registry):
    register(MINE)
    register(ReasoningFormat(name="mine", open="<plan>", close="</plan>"))
    model = deploy(Family("mine", ""))
    reading = insist(model, prepare(model, guided_choice=["yes"], thinking_token_budget=2), "<plan>abcdef")
    assert (reading.reasoning, reading.causes, reading.content) == ("ab", ["budget"], "yes")
    assert resolve_output_format(model.vocabulary, ["Hi<plan>"]).reasoning_name == "mine"


@pytest.mark.parametrize("name", ["qwen3", "auto", "none"])
def test_a_name_keeps_its_meaning(registry, name):
    with pytest.raises(ValueError, match=name):
        register(ReasoningFormat(name, "<a>", "</a>"))


@pytest.mark.parametrize(
    "change",
    [
        {"name": "a b"},
        {"open": ""},
        {"close": ()},
        {"close": "\n"},
        {"open": 1},
        {"closing": "x"},
        {"closing": 1},
        {"max_header_tokens": "3"},
    ],
    ids=str,
)
def test_a_format_that_could_not_work_is_refused(change):
    with pytest.raises(ValueError, match=r"name|must|needs"):
        ReasoningFormat(**{"name": "mine", "open": "<a>", "close": "</a>"} | change)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(SetupError, match=r"--reasoning-parser 'qwen' .*qwen3"):
        check_parser_names("qwen", "auto")
    with pytest.raises(SetupError, match=r"--tool-call-parser .*hermes"):
        check_parser_names("none", "qwen3")


def test_the_fingerprint_follows_a_formats_data(registry):
    vocabulary, seen = deploy("qwen3").vocabulary, []
    for close in ("</plan>", "</plan>", "<done>"):
        registry["mine"] = ReasoningFormat("mine", "<plan>", close)
        seen.append(resolve_output_format(vocabulary, None, reasoning_parser="mine").fingerprint)
    assert seen[0] == seen[1] != seen[2]


def test_auto_logs_its_choice(smol, caplog):
    caplog.set_level("INFO")
    output_format = resolve_output_format(smol.vocabulary, rendered_probes(smol))
    assert (output_format.reasoning_name, output_format.tool_name) == ("none", "none")
    assert "reasoning parser: none" in caplog.text


@pytest.mark.parametrize("rendered", [None, ["Hi"]])
def test_where_the_template_shows_no_marker_auto_reads_the_tokenizer(rendered):
    assert resolve_output_format(deploy("seed_oss").vocabulary, rendered).reasoning_name == "seed_oss"


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("step3", "<|BOT|>user\n{{ messages[0].content }}<|EOT|><|BOT|>assistant\n<think>\n"),
        (
            "granite",
            "<|start_of_role|>system<|end_of_role|>Think after 'Here is my thought process:' and answer after "
            "'Here is my response:'<|end_of_text|>{{ messages[0].content }}<|start_of_role|>assistant<|end_of_role|>",
        ),
        (
            "hunyuan_a13b",
            "{{ messages[0].content }}<|extra_0|>{{ '<think>\n\n</think>\n' if enable_thinking is false }}",
        ),
    ],
)
def test_auto_knows_a_family_by_the_shape_of_its_prompt(name, template):
    model = Deployment(deploy(name, template).checkpoint)
    assert (model.output_format.reasoning_name, model.output_format.tool_name) == (name, "none")
    reading = read(model, model.admit(), model.encode(FAMILIES[name].transcript("Hm", "Yes")))
    assert (reading.reasoning, reading.content) == ("Hm", "Yes")


@pytest.mark.parametrize("name", ["openai_gptoss", "kimi_k3"])
def test_a_tool_format_is_refused_without_the_reasoning_format_it_is_built_from(name):
    vocabulary, family = deploy(name).vocabulary, FAMILIES[name]
    with pytest.raises(SetupError, match=f"needs --reasoning-parser {name}"):
        resolve_output_format(vocabulary, None, reasoning_parser="qwen3", tool_call_parser=family.tools)
    rendered = rendered_probes(deploy(name).checkpoint)
    chosen = [resolve_output_format(vocabulary, rendered, reasoning_parser=each).tool_name for each in (name, "none")]
    assert chosen == [family.tools, "none"]
