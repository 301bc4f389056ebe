"""Patterns, choices, EBNF, Lark and structural tags, and the matchers that run them."""

import itertools
import json
import re
from types import SimpleNamespace

import llguidance
import pytest

from headrace.stages.compile import probe
from headrace.stages.compile.probe import GrammarProbe
from headrace.stages.grammar import backends
from headrace.stages.grammar.matchers import Matchers
from headrace.stages.grammar.refusal import Refusal
from support.grammars import (
    BYTES,
    CALL,
    END,
    OTHER_END,
    PADDING,
    admits,
    compiled,
    constraint_of,
    legal_tokens,
    open_matcher,
)

PATTERNS = [r"a+b?", r"(a|b1){1,2}", r"^[^a]\d*$", r"(?i)A(?:B|)", r"(\w+\s?){1,2}", r"[]a-b]{,2}|é", r"(^a|1)*b"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_means_what_it_does_in_python(pattern):
    bare, tagged = (
        compiled(pattern, "regex"),
        compiled({"format": {"type": "regex", "pattern": pattern}}, "structural_tag"),
    )
    for text in ("".join(chars) for size in range(4) for chars in itertools.product("ab1 é", repeat=size)):
        assert admits(bare, text) == admits(tagged, text) == bool(re.fullmatch(pattern, text, re.ASCII)), text


def test_a_pattern_that_would_stall_xgrammar_goes_to_llguidance():
    assert compiled(r"(\w+\s?){1,50}", "regex").backend == "llguidance"
    assert compiled('root ::= (word " "?){1,50}\nword ::= [a-z]+', "grammar").backend == "llguidance"
    assert compiled("[a-z ]+", "regex").backend == "xgrammar"


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("choice", ["a.b", "", 'é"\n'], ["a.b", "", 'é"\n'], ["axb", "a"]),
        ("choice", [f"c{index}" for index in range(2000)], ["c1", "c1999"], ["c2000"]),
        ("regex", r"\p{Lu}\p{L}*", ["Éa李"], ["éa", "A1"]),
        ("grammar", '# sums\nroot ::= root "+" n\n  | n\nn ::= [0-9]{1,2} | "(" root ")"', ["1+(22+3)"], ["1+", "123"]),
        ("grammar", 'root ::= [a-z]+ "a"', ["ba"], ["ab"]),
        ("grammar", 'start: "x" N+\nN: /[0-9]/', ["x12"], ["x"]),
    ],
)
def test_each_kind_admits_its_texts(kind, source, good, bad):
    grammar = compiled(source, kind)
    assert [text for text in good + bad if admits(grammar, text)] == good


def test_a_branch_that_cannot_finish_is_never_offered():
    grammar = compiled('root ::= "a" | "b" endless | "(" root ")"\nendless ::= "b" endless', "grammar")
    assert legal_tokens(open_matcher(grammar)) == list(b"(a")


def tag(begin, schema, **more):
    return {
        "type": "tag",
        "begin": begin,
        "content": {"type": "json_schema", "json_schema": schema, **more},
        "end": ";",
    }


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("kind", "source", "words"),
    [
        ("regex", "a(?=b)", "a lookahead, which is not supported, at character 2"),
        ("regex", r"(a)\1", "a backreference"),
        ("regex", "(a", "never closed at character 1"),
        ("regex", r"[^\s\S]", "no text"),
        ("regex", "\ud800", "surrogate"),
        ("grammar", "root ::= a\n\na ::= missing", "undefined rule `missing` is used at line 3, column 7"),
        ("grammar", 'main ::= "a"', "no rule named `root`"),
        ("grammar", "root ::= root", "no text"),
        ("grammar", "start: missing", "undefined rule `missing`"),
        ("structural_tag", {"format": {"type": "tag", "begin": "a", "end": "b"}}, "`/format` lacks `content`"),
        ("structural_tag", {"format": {"type": "token", "token": 9999}}, "not one of this model's"),
        ("structural_tag", {"format": tag("<", UNIQUE, param="forged")}, "keyword at `/uniqueItems`"),
        ("structural_tag", {"structures": [{"begin": "a", "schema": {}, "end": "b"}], "triggers": ["x"]}, "triggers"),
    ],
)
def test_a_refusal_names_the_place_and_the_cause(kind, source, words):
    with pytest.raises(Refusal) as raised:
        compiled(source, kind)
    assert raised.value.code == "grammar_invalid"
    assert words in raised.value.reason


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("grammar", "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000),
        ("regex", "(" * 50_000 + "a" + ")" * 50_000),
        ("json", '{"items":' * 15_000 + "{}" + "}" * 15_000),
    ],
    ids=["grammar", "regex", "json"],
)
def test_deep_nesting_is_too_complex(kind, source):
    with pytest.raises(Refusal, match="nests deeper") as raised:
        compiled(source, kind)
    assert raised.value.code == "grammar_too_complex"


def test_the_legacy_form_of_a_tag():
    structures = [{"begin": "<f=a>", "schema": {"type": "integer", "maximum": 5}, "end": "</f>"}]
    grammar = compiled({"structures": structures, "triggers": ["<f="]}, "structural_tag")
    assert admits(grammar, "so <f=a>5</f> then")
    assert not admits(grammar, "so <f=a>6</f>")


def tools(style, **schemas):
    calls = [
        tag(name, schema, style=style, param=f"tools[{index}].function.parameters", tool=name)
        for index, (name, schema) in enumerate(schemas.items())
    ]
    return compiled({"format": {"type": "or", "elements": calls}}, "structural_tag", composed=True)


@pytest.mark.parametrize("style", ["json", "qwen_xml", "minimax_xml", "glm_xml", "deepseek_xml", "gemma"])
def test_awkward_tools_compile_together_and_name_what_is_left(style):
    def taking(schema):
        return {"type": "object", "properties": {"x": schema}, "required": ["x"]}

    grammar = tools(
        style,
        bare={"type": "object", "properties": {}},
        long=taking({"type": "string", "maxLength": 100_000}),
        code=taking({"type": "string", "pattern": r"^\w+-\d{3}$"}),
        tree={"type": "object", "properties": {"x": {"$ref": "#"}, "y": {}}},
    )
    assert ("/tools/1/function/parameters/properties/x/maxLength" in grammar.checked_at_end) == (style != "json")
    assert admits(grammar, 'code{"x": "a-123"};') == (style == "json")
    assert not admits(grammar, 'code{"x": "a-12"};')
    assert admits(grammar, "code<parameter=x>a-123</parameter>;") == (style == "qwen_xml")


def test_a_refusal_in_a_tool_names_it():
    with pytest.raises(Refusal, match="`/properties/x/minimum`") as raised:
        tools("json", good={}, bad={"properties": {"x": {"minimum": "1"}}})
    assert (raised.value.tool, raised.value.param) == ("bad", "tools[1].function.parameters")


@pytest.mark.parametrize(("pattern", "backend"), [("éb.*", "xgrammar"), ("éb.{0,99}", "llguidance")])
def test_a_matcher_keeps_its_promises(pattern, backend):
    grammar = compiled(pattern, "regex")
    assert grammar.backend == backend
    matcher = open_matcher(grammar)
    assert matcher.forced_bytes() == "éb".encode()
    assert not matcher.accept(ord("x"))
    assert matcher.accept(0xC3)
    assert b"\xa9b".startswith(matcher.forced_bytes())  # xgrammar forces nothing from inside a character.
    assert all(map(matcher.accept, b"\xa9b"))
    legal = set(legal_tokens(matcher))
    assert legal >= {END, OTHER_END}
    assert legal.isdisjoint({CALL, PADDING})
    assert not any(map(matcher.accept, (CALL, PADDING, END, -1, 10**6)))
    matcher.rollback(1)
    assert legal_tokens(matcher) == [ord("b")]
    assert legal_tokens(open_matcher(grammar)) == [0xC3]


@pytest.mark.parametrize("pattern", ["ab", "ab{1,20}"])
def test_a_finished_text_can_end_and_be_rolled_back(pattern):
    matcher = open_matcher(compiled(pattern, "regex"))
    written = sum(map(matcher.accept, b"a" + b"b" * 20))
    for _ in range(2):
        assert legal_tokens(matcher) == [END, OTHER_END]
        assert matcher.forced_bytes() == b""
    assert not matcher.accept(ord("b"))
    matcher.rollback(written)
    assert legal_tokens(matcher) == [ord("a")]


def test_a_control_token_is_legal_only_where_a_tag_names_it():
    for begin in ("<|call|>", {"type": "token", "token": "<|call|>"}):
        assert admits(compiled({"format": tag(begin, {"const": 1})}, "structural_tag"), [CALL, *b"1;"])
    free = compiled(json.dumps({"format": {"type": "any_text"}}), "structural_tag")
    assert CALL not in legal_tokens(open_matcher(free))


def doubling(define, last):
    """Thirty rules that force a gigabyte of text."""
    return "".join(f"r{index} {define} r{index + 1} r{index + 1}\n" for index in range(30)) + f"r30 {define} {last}"


def pair_of(index):
    half = {"$ref": f"#/$defs/{index + 1}"}
    return {"prefixItems": [half, half], "minItems": 2, "items": False}


PAIRS = {"$defs": {str(index): pair_of(index) for index in range(30)} | {"30": {"const": 1}}, "$ref": "#/$defs/0"}
LONG_REPEAT = {"type": "repeat", "min": 100_000, "max": 100_000, "content": {"type": "const_string", "value": "a"}}


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("regex", "(a{1000}){1000}"),
        ("grammar", "root ::= r0\n" + doubling("::=", '"a"')),
        ("grammar", "start: r0\n" + doubling(":", '"a"')),
        ("json", PAIRS),
        ("json", {"items": {"const": 1}, "minItems": 900_000}),
        ("structural_tag", {"format": LONG_REPEAT}),
    ],
    ids=["regex", "EBNF", "Lark", "nested schema", "long array", "tag"],
)
def test_a_grammar_that_forces_a_vast_text_is_followed_by_its_masks_alone(kind, source):
    matcher = open_matcher(compiled(source, kind))
    assert matcher.forced_bytes() == b""
    assert legal_tokens(matcher) in ([ord("a")], [ord("[")])


def test_a_tool_that_forces_a_vast_text_is_followed_by_its_masks_alone():
    assert open_matcher(tools("json", f={"properties": {"x": {"const": 1}}})).forced_bytes() == b"f{"
    assert (
        open_matcher(tools("json", f={"properties": {"x": pair_of(-1)}, "$defs": PAIRS["$defs"]})).forced_bytes() == b""
    )


def test_requests_that_use_up_a_shared_lexer_do_not_fail_each_other(monkeypatch):
    # Each text below takes about 200 states.
    monkeypatch.setattr(backends, "_LLGUIDANCE_LIMITS", llguidance.LLParserLimits(max_lexer_states=300))
    grammar, matchers = compiled("a{1,200}|b{1,200}|c{1,200}|d{1,900}", "regex"), Matchers(BYTES)
    writers = {letter: matchers.open(grammar) for letter in b"abc"}
    for _ in range(190):
        for letter, matcher in writers.items():
            assert letter in legal_tokens(matcher)
            assert matcher.accept(letter)
    writers[ord("a")].rollback(190)
    assert legal_tokens(writers[ord("a")]) == list(b"abcd")
    greedy = matchers.open(grammar)
    with pytest.raises(backends.BackendError):
        all(legal_tokens(greedy) and greedy.accept(ord("d")) for _ in range(900))
    assert legal_tokens(matchers.open(grammar)) == list(b"abcd")


def charge_for_calls(monkeypatch, method, seconds):
    """Gives the probe a clock on which the nth call of each matcher's `method` costs `seconds(matcher number, n)`."""
    clock, numbers, real_open = [0.0], itertools.count(), Matchers.open

    def open_with_costs(self, grammar):
        matcher, number, calls = real_open(self, grammar), next(numbers), itertools.count()
        real = getattr(matcher, method)

        def charged(*args):
            clock[0] += seconds(number, next(calls))
            return real(*args)

        setattr(matcher, method, charged)
        return matcher

    monkeypatch.setattr(Matchers, "open", open_with_costs)
    monkeypatch.setattr(probe, "time", SimpleNamespace(process_time=lambda: clock[0]))


LETTERS = {"format": {"type": "regex", "pattern": "[a-z]{20}"}}


def test_one_pause_of_the_process_does_not_refuse_a_grammar(monkeypatch):
    charge_for_calls(monkeypatch, "accept", lambda matcher, call: 0.2 if (matcher, call) == (0, 5) else 0)
    assert admits(compiled(LETTERS, "structural_tag"), "a" * 20)


@pytest.mark.parametrize(
    ("method", "seconds"),
    [
        ("accept", lambda matcher, call: 0.05 if call == 5 else 0),
        ("fill_mask", lambda matcher, call: 0.05),
        ("fill_mask", lambda matcher, call: 0.3 if (matcher, call) == (0, 5) else 0),
    ],
    ids=["one token on every walk", "every mask", "a state's first mask"],
)
def test_a_slow_grammar_is_refused(method, seconds, monkeypatch):
    charge_for_calls(monkeypatch, method, seconds)
    with pytest.raises(Refusal, match="too long to check"):
        compiled(LETTERS, "structural_tag")


@pytest.mark.parametrize("tagged", [False, True], ids=["bare", "in a tag"])
def test_the_probe_visits_rules_that_lie_far_from_the_start(tagged, monkeypatch):
    walked = []
    monkeypatch.setattr(GrammarProbe, "_walk", lambda _, grammar, *limits: walked.append(grammar))
    source = 'root ::= "x"{999} tangle\ntangle ::= tangle tangle | "a"'
    tag = {"format": {"type": "grammar", "grammar": source}}
    GrammarProbe(BYTES).choose_grammar(
        constraint_of(tag, "structural_tag") if tagged else constraint_of(source, "grammar")
    )
    assert any(admits(grammar, "aaa") for grammar in walked)
