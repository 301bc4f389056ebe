"""Granite 3.3's markers are plain text, and its tokenizer merges their edges with the text beside them."""

import pytest

from support import families
from support.families import Deployment, write_family
from support.tool_formats import MODELS
from support.turns import legal_next, open_guide, prepare, say, tool


@pytest.fixture
def granite(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_WORDS", [*families._WORDS, "><", ".</"])
    return Deployment(write_family(tmp_path, MODELS["granite"]), "granite3_3", "granite")


def tokens_of(model, *pieces):
    table = model.vocabulary.pieces
    return [token for each in pieces for token in ([table.index(each)] if type(each) is bytes else model.encode(each))]


def test_one_token_may_end_the_close_and_begin_the_wrapper(granite):
    job = prepare(granite, guided_choice=["<b", "yes"])
    start = tokens_of(granite, "<think>Hm</think", b"><")
    assert say(granite, job, start + tokens_of(granite, "response>yes</response><|im_end|>")).content == "yes"
    guide = open_guide(granite, job)
    for token in start:
        guide.advance(token)
    legal = [granite.spell([token]) for token in legal_next(granite, guide).nonzero()[0]]
    assert legal
    assert all("response>".startswith(text) for text in legal)


def test_a_free_answer_beside_tools_may_end_inside_the_token_that_begins_the_wrappers_close(granite):
    script = tokens_of(granite, "<think>Hm</think><response>Yes", b".</", "response><|im_end|>")
    reading = say(granite, prepare(granite, tools=[tool("f")]), script)
    assert (reading.content, reading.finish_reason) == ("Yes.", "stop")
