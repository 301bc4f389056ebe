from dataclasses import replace

import pytest

from headrace.stages.decode.guidance.jump_forward import CONTEXT_TOKENS, Retokenizer


def spell(vocabulary, before, forced):
    retokenizer, tokens = Retokenizer(vocabulary), list(before)
    while forced and (token := retokenizer.next_token(tokens[-CONTEXT_TOKENS:], forced)) is not None:
        tokens.append(token)
        forced = forced[len(vocabulary.pieces[token]) :]
    return tokens[len(before) :]


@pytest.mark.parametrize(
    "text",
    ['{"customer_name": "', '", "order": {"order_number":', '{\n    "größe": "\U0001f9ed 東京", "it\'s', "ab, " * 60],
)
def test_token_by_token_equals_the_tokenizer_from_any_point(smol, text):
    vocabulary = smol.vocabulary
    whole = vocabulary.encode(text)
    for cut in range(min(len(whole), 30)):
        rest = b"".join(vocabulary.pieces[token] for token in whole[cut:])
        assert spell(vocabulary, whole[:cut], rest) == whole[cut:]


def test_text_that_the_model_split_unusually_is_still_spelled(smol):
    vocabulary = smol.vocabulary
    assert spell(vocabulary, vocabulary.encode('a"'), b', "city') == vocabulary.encode(', "city')


def test_half_a_character_at_the_end_is_left_to_the_model(smol):
    vocabulary = smol.vocabulary
    assert spell(vocabulary, [], "name東".encode()[:-1]) == vocabulary.encode("name")


def test_a_token_that_only_the_tokenizer_has_is_left_to_the_model(smol):
    whole = smol.vocabulary
    last = len(whole) - 1
    vocabulary = replace(whole, pieces=whole.pieces[:last])
    assert whole.encode(whole.pieces[last].decode()) == [last]
    assert spell(vocabulary, [], whole.pieces[last]) == []
