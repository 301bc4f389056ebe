"""Text out of SmolLM2's real tokens, where markers are plain text and characters span tokens."""

import json
import random

import pytest

from headrace.parsers.reader import TurnReader
from headrace.pipeline.requests.events import merge
from headrace.schemas.tokens import TokenLogprobs
from headrace.stages.detokenize import Detokenizer
from support.families import FAMILIES, Deployment, deploy
from support.turns import read, schema_format, tool

END = 2


@pytest.fixture(scope="module")
def model(smol):
    return Deployment(smol, "deepseek_r1")


def start(model, seed="seed", **body):
    return Detokenizer(model.admit(**body), model.output_format, call_id_seed=seed)


def test_any_tokens_give_the_tokenizers_own_text(model, smol):
    rng, job = random.Random(0), model.admit(prompt="</think> Q")
    for _ in range(200):
        tokens = [rng.randrange(3, rng.choice([260, len(model.vocabulary)])) for _ in range(20)]
        assert read(model, job, tokens).content == smol.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ([44, 82, 46, 104, 9617, 82, 46], "<b>x</b>"),
        ([33, 2067, END], "1 <"),
        ([44, 17400], "<think"),
        ([2231, 117, 3925], "ok\ufffd planet"),
        ([10813, 117], "\ufffd"),
        ([198, 3925], "\n planet"),
    ],
)
def test_nothing_is_lost_or_raised(model, tokens, text):
    assert read(model, model.admit(), tokens).content == text


def test_an_answer_may_quote_the_close(model):
    job = model.admit(prompt="<think>", response_format=schema_format({"type": "string"}))
    tokens = model.encode("Hm</think>") + model.encode('"a </think> b"')
    assert read(model, job, tokens).content == '"a </think> b"'


def test_a_character_is_never_split(model):
    detokenizer = start(model, prompt="Q")
    assert [[event.text for event in detokenizer.feed([token])] for token in (10813, 117, 251)] == [[], [], ["🧭"]]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(model):
    assert read(model, model.admit(prompt=[2231, 15107, 117]), [251, 3925]).content == "🧭 planet"


def test_the_start_of_a_stop_string_is_held_back(model):
    stopped = start(model, prompt="Q", stop="END OF LIST")
    assert stopped.feed([16317, 6016, 450, 9814]) + stopped.flush() == []
    cut = start(model, prompt="Q", stop="END OF LIST", max_tokens=3)
    assert cut.feed([16317, 6016, 450]) == []
    assert [event.text for event in cut.flush()] == ["END OF L"]


@pytest.mark.parametrize("family", FAMILIES)
def test_runs_of_plain_tokens_read_as_they_do_one_by_one(family, monkeypatch):
    model, rng, turns = deploy(family), random.Random(family), []
    chunks = [*model.output_format.reasoning.markers, "\n", " ", "é🧭", "some words", "<"]
    for _ in range(40):
        text = "".join(chunk[: rng.choice([99, 99, 3])] for chunk in rng.choices(chunks, k=12))
        tokens = model.encode(text)
        turns.append((model.admit(max_tokens=rng.randint(1, 2 * len(tokens))), tokens))
    quick = [read(model, job, tokens, cuts=[len(tokens) // 2]) for job, tokens in turns]
    monkeypatch.setattr(TurnReader, "skip", lambda *_: False)
    assert quick == [read(model, job, tokens) for job, tokens in turns]


def test_a_delta_may_be_empty_huge_or_an_iterator(model):
    detokenizer = start(model, prompt="<think>")
    assert detokenizer.feed([]) == []
    events = detokenizer.feed(iter([3925] * 5000 + model.encode("</think>ok") + [END]))
    assert [event.type for event in events] == ["reasoning", "reasoning_end", "content"]
    assert (detokenizer.reasoning_tokens, detokenizer.completion_tokens) == (5000, 5005)


def test_a_turn_cut_inside_reasoning_keeps_it(model):
    reading = read(model, model.admit(prompt="<think>"), model.encode("so 1 </"), ending="cancelled")
    assert (reading.reasoning, reading.content, reading.finish_reason) == ("so 1 </", "", "cancelled")


@pytest.mark.parametrize("name", ["olmo3", "hunyuan_a13b", "kimi_k3"])
def test_logprobs_cover_the_answer_and_nothing_else(name):
    model = deploy(name)
    tokens = model.encode(FAMILIES[name].transcript("a < b", "x\né <y"))
    detokenizer = start(model, logprobs=True, top_logprobs=1)
    scores = [TokenLogprobs(logprob=-at, top=((token, float("-inf")),)) for at, token in enumerate(tokens)]
    events = [event for at, token in enumerate(tokens) for event in detokenizer.feed([token], [scores[at]])]
    reported = [each for event in events + detokenizer.flush() if event.type == "content" for each in event.logprobs]
    assert bytes(byte for each in reported for byte in each.bytes).decode() == "x\né <y"
    assert all(model.vocabulary.pieces[tokens[-int(each.logprob)]] == bytes(each.bytes) for each in reported)
    assert {each.top_logprobs[0].logprob for each in reported} == {-9999}


@pytest.mark.parametrize("stop", [[], ["a" * 255 + "b"]], ids=["flowing", "held back"])
def test_an_event_carries_a_bounded_number_of_logprobs(stop):
    model = deploy("qwen3")
    detokenizer = start(model, prompt="Q", logprobs=True, stop=stop)
    events = detokenizer.feed(model.encode("a" * 450), [TokenLogprobs(logprob=0)] * 450) + detokenizer.flush()
    counts = [len(event.logprobs) for event in events]
    assert (max(counts), sum(counts), "".join(event.text for event in events)) == (100, 450, "a" * 450)


def test_the_logprobs_of_tokens_without_text_do_not_pile_up():
    model = deploy("qwen3")
    detokenizer, silent = start(model, prompt="Q", logprobs=True), model.vocabulary.added["<|im_start|>"]
    events = detokenizer.feed([silent] * 950, [TokenLogprobs(logprob=0)] * 950)
    assert sum(len(event.logprobs) for event in events) == 900
    events += detokenizer.feed(model.encode("ab"), [TokenLogprobs(logprob=0)] * 2)
    # Release 1 makes as many events, and a worker that takes over skips a number of them.
    assert [(event.text, len(event.logprobs)) for event in events] == [("", 100)] * 9 + [("a", 51), ("b", 1)]


def test_logprobs_of_long_tokens_are_spread_over_events_that_fit_a_message():
    model = deploy("qwen3")
    detokenizer = start(model, prompt="Q", logprobs=True, top_logprobs=20)
    detokenizer._pieces = [b"\x01" * 256 for _ in model.vocabulary.pieces]
    scores = [TokenLogprobs(logprob=0, top=((5, -1.2345678901234567),) * 20)] * 100
    pieces, sizes, count = detokenizer.feed(model.encode("a" * 100), scores) + detokenizer.flush(), [], 0
    while pieces:
        event, merged = merge(pieces)
        sizes.append(len(event.encode()))
        count += len(event.logprobs)
        del pieces[:merged]
    assert (count, sum(sizes) > 2**22, max(sizes) < 800_000) == (100, True, True)


def test_arguments_stream_and_call_ids_follow_the_seed():
    model = deploy("qwen3")
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "long text"}}\n</tool_call>'

    def events(seed):
        detokenizer = start(model, seed, tools=[tool("f", a={"type": "string"})])
        return [event for token in model.encode(f"{call}\n{call}") for event in detokenizer.feed([token])]

    assert len(events("one")) > 20
    assert events("one") == events("one")
    assert len({event.call_id for event in events("one") + events("two") if event.call_id}) == 4


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, "\n  two\n\nlines \n", "\n  two\n\nlines \n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 42 ", 42),
        ({"type": "number"}, "42", 42),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"enum": ["1", "b"]}, " 1", "1"),
        ({"enum": [" a", "b"]}, "\n a ", " a"),
        ({"type": "array"}, r'["\\", "\"</parameter>"]', ["\\", '"</parameter>']),
        ({"type": ["object", "null"]}, '{"</parameter>": 1}', {"</parameter>": 1}),
        ({"type": ["array", "string"]}, '["a', '["a'),
        ({"enum": [1, "b"]}, "1", 1),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"$ref": "#/properties/text"}, "true", "true"),
        ({"$ref": "#/properties/a"}, "true", True),
        ({}, "NaN", "NaN"),
        ({}, "[1]", [1]),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, written, value):
    model = deploy("step3p5")
    job = model.admit(tools=[tool("f", a=schema, text={"type": "string"})])
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    for cuts in (None, []):
        [call] = read(model, job, model.encode(text), cuts=cuts).message.tool_calls
        assert call.function.arguments == json.dumps({"a": value})
