import random

import pytest

from headrace.stages.decode.speculation.ngram import NgramProposer
from headrace.stages.decode.speculation.policy import _MARGIN, Acceptance, StepCost, worth_feeding

LETTERS = [bytes([byte]) for byte in range(256)]


def continuation(proposer, count):
    tokens = []
    while len(tokens) < count and (draft := proposer.propose(tokens)):
        tokens.append(draft[0])
    return tokens


def test_a_copy_is_followed_across_another_tokenization(smol):
    vocabulary = smol.vocabulary
    tokens = vocabulary.encode("I am Omar Lindqvist of Quito. ") + vocabulary.encode('{"name": "Omar')
    proposed = continuation(NgramProposer(vocabulary.pieces, tokens, 100), len(vocabulary.encode(" Lindqvist")))
    assert proposed == vocabulary.encode(" Lindqvist")


def test_the_longest_match_wins_and_is_of_another_kind():
    long, long_kind = NgramProposer(LETTERS, list(b"the red fox1, a fox2, the red fox"), 100).propose([])
    short, short_kind = NgramProposer(LETTERS, list(b"the red fox1, a fox2, one big fox"), 100).propose([])
    assert (long, short) == (ord("1"), ord("2"))
    assert long_kind != short_kind


def test_new_text_gives_no_draft():
    assert NgramProposer(LETTERS, list(b"abcdefg"), 100).propose([]) is None


@pytest.mark.parametrize("seed", range(5))
def test_reading_in_bulk_equals_reading_token_by_token(seed):
    rng = random.Random(seed)
    pieces = [b"", b"a", b"b", b"ab", b"\xff\xfe", b"abcabcabcabc"]
    script = rng.choices(range(len(pieces)), k=600)
    growing = []
    steady = NgramProposer(pieces, growing, 600)
    for at, token in enumerate(script, 1):
        growing.append(token)
        steady._index_new_tokens()
        if at % 100 == 0:
            grown = script[: at - 60]
            bulk = NgramProposer(pieces, grown, 600)
            bulk._index_new_tokens()
            grown += script[at - 60 : at]
            bulk._index_new_tokens()
            assert (bulk._tables, bulk._text, bulk._starts) == (steady._tables, steady._text, steady._starts)


def fitted(rows, seconds):
    rng, cost = random.Random(0), StepCost()
    for _ in range(200):
        drafts, prefill = rng.choice([0, 0, rows, 3 * rows]), rng.choice([0] * 9 + [200])
        tokens = rows + drafts + prefill
        cost.record(rows=rows, tokens=tokens, draws=rows + drafts, seconds=seconds(tokens) * rng.uniform(0.9, 1.1))
    return cost.break_even


def test_drafts_are_cheap_for_a_lone_stream_and_dear_in_a_full_batch():
    def seconds(tokens):
        return 0.015 + 0.002 * tokens

    assert fitted(1, seconds) == pytest.approx(_MARGIN * 2 / 17, rel=0.2)
    assert fitted(16, seconds) == pytest.approx(_MARGIN * 32 / 47, rel=0.1)
    assert fitted(16, lambda tokens: 0.015 + 1e-6 * tokens) <= 0.1


def test_a_huge_batch_does_not_look_for_drafts():
    assert fitted(256, lambda tokens: 1.0) < 1
    assert fitted(257, lambda tokens: 1.0) == 1


def test_a_request_starts_from_the_common_record_and_then_follows_its_own():
    common = Acceptance()
    for _ in range(50):
        Acceptance(common).record(7, True)
    own = Acceptance(common)
    assert own.chance(7) > 0.9
    for _ in range(12):
        own.record(7, False)
    assert own.chance(7) < 0.25
    assert own.chance(8) == 0.5


def test_a_draft_must_be_likelier_the_more_forced_text_hangs_on_it():
    assert worth_feeding(0.6, 1, break_even=0.5)
    assert not worth_feeding(0.6, 5, break_even=0.5)
    assert not worth_feeding(0.99, 1, break_even=1.1)
