"""The incremental machine against slow references that look at the whole sequence."""

import random
import re
from itertools import combinations, product

import pytest

from headrace.parsers import ReasoningFormat
from headrace.parsers.machine import Transition
from headrace.parsers.output_format import OutputFormat
from headrace.parsers.reader import TurnReader
from headrace.parsers.scanner import Scanner
from headrace.parsers.vocabulary import Vocabulary
from headrace.schemas.job import Job, Sampling
from headrace.schemas.turn import Turn
from support.families import FAMILIES, deploy
from support.turns import read

GAP = r"[ \n]{0,4}"


def job_from(start, **sampling):
    return Job(prompt=(0,), sampling=Sampling(max_tokens=10**6, **sampling), turn=Turn(start=start))


def run(output_format, job, tokens):
    """(reasoning, answer, the positions at which reasoning ended), by way of both the quick and the full path."""
    reader, texts, ends = TurnReader(job, output_format), {"reasoning": "", "answer": ""}, []
    for position, token in enumerate([*tokens, None]):
        if token is not None and reader.skip(token):
            parts = [reader.machine.text_of_skipped([token])]
        else:
            parts = reader.flush() if token is None else reader.feed(token)
        for part in parts:
            if isinstance(part, Transition):
                ends.append(position)
            else:
                texts[part.channel] += part.symbols
    return texts["reasoning"].strip(), texts["answer"], ends


def two_marker_reference(format, start, pieces):
    text = "".join(pieces)
    opens, closes = ("|".join(map(re.escape, markers)) for markers in (format.opens, format.closes))
    begin = 0
    if start == "undecided":
        if bare := re.match(f"{GAP}({closes})", text):
            return "", text[bare.end() :].lstrip(), []
        if not (opened := re.match(f"{GAP}({opens})", text)):
            return "", text, []
        begin = opened.end()
    if not (closed := re.compile(closes).search(text, begin)):
        return text[begin:].strip(), "", []
    position = next(at for at in range(len(pieces)) if len("".join(pieces[: at + 1])) >= closed.end())
    return text[begin : closed.start()].strip(), text[closed.end() :].lstrip(), [position]


def toy_output_format(pieces, format):
    def encode(text):
        return [pieces.index(char) for char in text]

    table = tuple(piece.encode() for piece in [*pieces, "$"])
    return OutputFormat(Vocabulary(table, {}, frozenset(), frozenset({len(pieces)}), encode), format, None)


@pytest.mark.parametrize("start", ["undecided", "reasoning"])
def test_every_short_sequence_of_plain_text(start):
    """The close overlaps itself, and tokens hold its end with the answer, or both markers."""
    format = ReasoningFormat("toy", "<a", "aa>")
    pieces = ["a", ">", "<", " ", "a>x", "<aa", "> <"]
    output_format, job = toy_output_format(pieces, format), job_from(start)
    for length in range(6):
        for tokens in product(range(len(pieces)), repeat=length):
            expected = two_marker_reference(format, start, [pieces[token] for token in tokens])
            assert run(output_format, job, tokens) == expected, tokens


@pytest.mark.parametrize("name", ["olmo3", "granite"])
@pytest.mark.parametrize("start", ["undecided", "reasoning"])
def test_long_marker_dense_plain_text(name, start):
    model, rng = deploy(name), random.Random(name)
    format = model.output_format.reasoning
    for _ in range(300):
        chunks = [rng.choice([*format.markers, "\n", '"x', "{"]) for _ in range(rng.randrange(40))]
        text = "".join(chunk[: rng.randrange(len(chunk) + 1)] if rng.random() < 0.8 else chunk for chunk in chunks)
        tokens = model.encode(text)
        expected = two_marker_reference(format, start, [model.spell([token]) for token in tokens])
        assert run(model.output_format, job_from(start), tokens) == expected, text


def kimi_reference(pieces):
    """The newest marker decides."""
    thinking, ends = True, []
    for end in range(3, len(pieces) + 1):
        if pieces[end - 3 : end] == ["<|open|>", "think", "<|sep|>"]:
            thinking = True
        elif thinking and pieces[end - 3 : end] == ["<|close|>", "think", "<|sep|>"]:
            thinking = False
            ends.append(end - 1)
    return ends


def test_kimi_k3_follows_its_newest_marker():
    model, rng = deploy("kimi_k3"), random.Random(3)
    pieces = ["<|open|>", "<|close|>", "think", "<|sep|>", "x"]
    ids = {piece: model.encode(piece)[0] for piece in pieces}
    phrases = [*([piece] for piece in pieces), ["<|open|>", "think", "<|sep|>"], ["<|close|>", "think", "<|sep|>"]]
    short = [list(each) for length in range(7) for each in product(pieces, repeat=length)]
    long = [[piece for phrase in rng.choices(phrases, k=100) for piece in phrase] for _ in range(100)]
    job = job_from("reasoning")
    for sequence in short + long:
        assert run(model.output_format, job, [ids[piece] for piece in sequence])[2] == kimi_reference(sequence), (
            sequence
        )


def harmony_reference(pieces):
    """Where reasoning first ends: `<|channel|>final`, up to 19 tokens of the same message, `<|message|>`."""
    for end, piece in enumerate(pieces):
        for gap in range(20):
            start = end - gap - 2
            header = pieces[max(start, 0) : end]
            if piece == "<|message|>" and header[:2] == ["<|channel|>", "final"] and "<|end|>" not in header:
                return [end]
    return []


def test_harmony_ends_at_a_final_header():
    model, rng = deploy("openai_gptoss"), random.Random(5)
    pieces = ["<|channel|>", "final", "<|message|>", "<|end|>", "x"]
    ids = {piece: model.encode(piece)[0] for piece in pieces}
    short = [list(each) for length in range(7) for each in product(pieces, repeat=length)]
    gaps = [["<|channel|>", "final", *"x" * gap, "<|message|>"] for gap in range(24)]
    phrases = [["<|channel|>", "final"], ["<|message|>"], ["<|end|>"], ["x"] * 9, ["x"] * 10, ["x"] * 19]
    long = [[piece for phrase in rng.choices(phrases, k=30) for piece in phrase] for _ in range(300)]
    job = job_from("reasoning")
    for sequence in short + gaps + long:
        ends = run(model.output_format, job, [ids[piece] for piece in sequence])[2]
        assert ends[:1] == harmony_reference(sequence), sequence
    assert [bool(harmony_reference(each)) for each in gaps] == [True] * 20 + [False] * 4


def test_stop_strings_cut_where_a_search_of_the_whole_text_does():
    pieces, stops = ["a", "b", "ab", "bba", "c"], ("aab", "bbab", "ab" * 3, "cc")
    output_format, job = toy_output_format(pieces, None), job_from("answer", stop=stops)
    for tokens in product(range(len(pieces)), repeat=5):
        text = "".join(pieces[token] for token in tokens)
        found = [(at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0]
        assert run(output_format, job, tokens)[1] == (text[: min(found)[1]] if found else text)


def test_a_scanner_holds_only_what_may_become_a_marker():
    assert Scanner(["abc", "bd"]).split("xaxab") == ("xax", None, "ab")
    assert Scanner(["abc", "bd"]).split("xabx") == ("xabx", None, "")


@pytest.mark.parametrize("name", FAMILIES)
def test_every_way_of_cutting_gives_the_same_events(name):
    model, rng = deploy(name), random.Random(name)
    job = model.admit()
    whole = model.encode(FAMILIES[name].transcript("é <", "ü <"))
    expected = read(model, job, whole)
    assert (expected.reasoning, expected.content) == ("é <", "ü <")
    for cuts in [*combinations(range(0, len(whole), 3), 2), *([cut, cut] for cut in range(len(whole)))]:
        assert read(model, job, whole, cuts=cuts) == expected
    phrases = [*map(model.encode, model.output_format.reasoning.markers), *([token] for token in whole[:-1])]
    for _ in range(20):
        tokens = [token for phrase in rng.choices(phrases, k=40) for token in phrase]
        cuts = sorted(rng.choices(range(len(tokens)), k=5))
        assert read(model, job, tokens, cuts=cuts) == read(model, job, tokens) == read(model, job, tokens, cuts=[])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_state_does_not_grow_with_the_turn(name):
    model, rng = deploy(name), random.Random(name)
    beginnings = [model.encode(marker)[:-1] for marker in model.output_format.reasoning.markers]
    padding = len(model.vocabulary) - 1
    phrases = [*beginnings, model.encode("\n"), [padding] * 50]
    for start in ("reasoning", "answer"):
        reader = TurnReader(job_from(start, stop=("\n<never>",)), model.output_format)
        for phrase in rng.choices(phrases, k=150):
            for token in phrase:
                reader.feed(token)
            fields = [*vars(reader).values(), *vars(reader.machine).values()]
            assert sum(len(field) for field in fields if isinstance(field, str | tuple | list)) < 100


def test_a_marker_with_a_token_of_its_own_is_text_when_spelled():
    for name, ends in (("seed_oss", []), ("minimax_m3", ["marker"])):
        model = deploy(name)
        spelled = [token for char in model.output_format.reasoning.closes[0] for token in model.encode(char)]
        assert read(model, job_from("reasoning"), spelled).causes == ends


def test_one_marker_may_both_open_and_close():
    output_format = toy_output_format(["|", "x"], ReasoningFormat("bars", "|", "|"))
    assert run(output_format, job_from("undecided"), [0, 1, 0, 1, 0]) == ("x", "x|", [2])


def test_a_plain_wrapper_is_dropped_only_at_the_end():
    model = deploy("hunyuan_a13b")
    text = FAMILIES["hunyuan_a13b"].transcript("Hm", "Write </answer> last.")
    assert read(model, model.admit(), model.encode(text)).content == "Write </answer> last."
