"""Fingerprints are stored, so data that release 1 wrote opens only while they keep their values."""

from dataclasses import dataclass, fields

import pytest

from headrace.parsers import ReasoningFormat, fingerprint
from headrace.parsers.formats import REASONING_FORMATS
from headrace.parsers.output_format import OutputFormat
from headrace.parsers.tool_formats import TOOL_FORMATS, KeyValueSyntax, ToolFormat
from headrace.parsers.vocabulary import Vocabulary

VOCABULARY = Vocabulary(
    pieces=(b"a", b"<think>", b"<|end|>"),
    added={"<think>": 1, "<|end|>": 2},
    control=frozenset({2}),
    end_tokens=frozenset({2}),
    encode=list,
)
# Computed by the code of release 1 (commit bd76328), for each of its formats. Never change one.
# A new built-in format gets a row with the value that it first ships with.
RELEASE_1 = {
    ("none", "none"): "6263a560bee469c4",
    ("deepseek_r1", "none"): "f6d7c417fd35065b",
    ("qwen3", "none"): "530d0635add07270",
    ("minimax_m2", "none"): "7750ea04f958ac85",
    ("olmo3", "none"): "88b83e636c11110c",
    ("step3", "none"): "e433b3e7471c0a23",
    ("step3p5", "none"): "1e31a12e9f533f83",
    ("glm45", "none"): "720f32cad11d7fb7",
    ("deepseek_v3", "none"): "c4ef37635b40c5da",
    ("kimi_k2", "none"): "bb7a827d73cd027a",
    ("granite3_3", "none"): "0af441e86113a2e7",
    ("hunyuan_a13b", "none"): "5389b6f964dde3b3",
    ("minimax_m3", "none"): "7d332c2f160cb069",
    ("mistral", "none"): "9ddfcb422c8bc0e1",
    ("seed_oss", "none"): "a1557bbea68c3fb4",
    ("gemma4", "none"): "1c78c1bef239a4db",
    ("granite", "none"): "b114aae30edbabcc",
    ("kimi_k3", "none"): "e34671ff9612cd36",
    ("openai_gptoss", "none"): "5aaf4f83ffe61854",
    ("qwen3", "hermes"): "9593d38448ca13b9",
    ("qwen3", "qwen3_xml"): "0395eea8d8f5e7e5",
    ("qwen3", "glm45"): "c4e875943e3c31c5",
    ("openai_gptoss", "openai"): "b503a4b0b3185513",
    ("qwen3", "deepseek_v31"): "eeae982475091985",
    ("qwen3", "kimi_k2"): "e9d973d5cc8704ba",
    ("kimi_k3", "kimi_k3"): "ae12ab2b9ba932ea",
    ("qwen3", "llama3_json"): "4a4cb731acc56c6f",
    ("none", "hermes"): "545d0e995852edb1",
    # These came after release 1.
    ("none", "granite"): "d553c172d2f7977b",
    ("none", "gemma4"): "a1fe1e2b7ec30c85",
    ("none", "mistral"): "56b03ec6f3b52d57",
    ("none", "deepseek_v4"): "48517ad4be6a7ebe",
    ("none", "deepseek_v41"): "07c486733a0c6a2b",
    ("none", "lfm2"): "bcde5c36c504a1ce",
    ("none", "minimax_m2"): "63429e4f732b5b87",
}
RELEASE_1_PLUGIN = "5d7a4b59fb57ea76"


def fingerprint_of(reasoning, tools=None):
    return OutputFormat(VOCABULARY, reasoning, tools).fingerprint


@pytest.mark.parametrize(("reasoning", "tools"), RELEASE_1)
def test_a_built_in_format_has_the_fingerprint_of_release_1(reasoning, tools):
    assert fingerprint_of(REASONING_FORMATS.get(reasoning), TOOL_FORMATS.get(tools)) == RELEASE_1[reasoning, tools]


def test_every_built_in_format_is_pinned():
    assert {reasoning for reasoning, _ in RELEASE_1} == {*REASONING_FORMATS, "none"}
    assert {tools for _, tools in RELEASE_1} == {*TOOL_FORMATS, "none"}


def test_a_plugins_format_has_the_fingerprint_of_release_1():
    plugin = ReasoningFormat("mine", ("<plan>", "Let’s plan:"), ["</plan>"], reopens=True)
    assert fingerprint_of(plugin) == RELEASE_1_PLUGIN


def test_renaming_the_classes_changes_no_fingerprint(monkeypatch):
    for kind in (ReasoningFormat, ToolFormat, KeyValueSyntax):
        monkeypatch.setattr(kind, "__repr__", lambda _: "Renamed()")
    assert fingerprint_of(REASONING_FORMATS["qwen3"], TOOL_FORMATS["qwen3_xml"]) == RELEASE_1["qwen3", "qwen3_xml"]


def test_a_new_field_changes_the_fingerprint_only_of_the_formats_that_set_it(monkeypatch):
    @dataclass(frozen=True)
    class NextRelease(ReasoningFormat):
        nested: bool = False

    monkeypatch.setitem(fingerprint._HASHED, NextRelease, fingerprint._HASHED[ReasoningFormat])
    qwen3 = {field.name: getattr(REASONING_FORMATS["qwen3"], field.name) for field in fields(ReasoningFormat)}
    assert fingerprint_of(NextRelease(**qwen3)) == RELEASE_1["qwen3", "none"]
    assert fingerprint_of(NextRelease(**qwen3, nested=True)) != RELEASE_1["qwen3", "none"]
