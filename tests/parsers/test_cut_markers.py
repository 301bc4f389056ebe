"""No part of a marker is shown when `max_tokens` falls inside it."""

import pytest

from support.families import FAMILIES, deploy
from support.turns import insist, prepare, read, tool


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_cut_anywhere_shows_no_marker(name):
    model, family = deploy(name), FAMILIES[name]
    tokens = model.encode(family.transcript("11", "22"))
    for limit in range(1, len(tokens)):
        reading = read(model, model.admit(max_tokens=limit, min_answer_tokens=0), tokens[:limit], ending="length")
        for text, whole in ((reading.reasoning or "", "11"), (reading.content.removesuffix("<"), "22")):
            # Granite 3.2's markers are sentences, whose first word alone is ordinary text.
            assert text.strip().rstrip("Her").strip() in whole, model.spell(tokens[:limit])


@pytest.mark.parametrize("name", ["olmo3", "granite3_3", "hunyuan_a13b"])
def test_max_tokens_inside_a_close_that_a_budget_forces_or_completes(name):
    model, family = deploy(name), FAMILIES[name]
    opening, _, closing = family.thought.partition("{}")
    start = len(model.encode(opening + "11"))
    for limit in range(start, start + len(model.encode(closing)) + 1):
        for budget in (2, 3, 4):
            job = prepare(model, max_tokens=limit, thinking_token_budget=budget, min_answer_tokens=0)
            reading = insist(model, job, family.thought.format("11") + "2" * 30)
            assert reading.reasoning.strip() == "11"


def test_a_cut_opener_of_calls_is_dropped_but_ordinary_text_is_not():
    model = deploy("olmo3")
    for text, content in (("a <tool_c", "a "), ("a <", "a <"), ("a <tool_c<|im_end|>", "a <tool_c")):
        tokens = model.encode(f"Hm</think>{text}")
        job = model.admit(tools=[tool("f")], max_tokens=len(tokens), min_answer_tokens=0)
        assert read(model, job, tokens).content == content
