"""The boundary between thinking and answer, and how each stop parameter meets a grammar."""

import json
import random

import numpy as np
import pytest

from headrace.schemas.errors import RequestError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.guidance.guide import Guide
from support import ROOT, SMOL
from support.families import FAMILIES, Deployment, deploy
from support.turns import generate, insist, legal_next, open_guide, prepare, say, schema_format, tool

OBJECT = schema_format(tool("answer", ok={"type": "boolean"})["function"]["parameters"])
ANSWER = '{"ok": true}'
END = "<|im_end|>"
UNDECIDED = {"prompt": "Q<|im_end|>\n<|im_start|>assistant\n"}


@pytest.fixture(scope="module")
def plain():
    """SmolLM2's tokenizer, in which every marker is plain text."""
    return Deployment(Checkpoint.open(SMOL, chat_template=ROOT / "examples" / "smollm2-tools.jinja"))


def legal_texts(model, job, said=""):
    guide = open_guide(model, job)
    for token in model.encode(said):
        guide.advance(token)
    return {model.spell([token]) for token in legal_next(model, guide).nonzero()[0]}


def test_a_raw_prompt_is_constrained_from_its_first_token(plain):
    job = prepare(plain, prompt="Pick a colour:", guided_choice=["teal", "plum"])
    assert all("teal".startswith(text) or "plum".startswith(text) for text in legal_texts(plain, job))


@pytest.mark.parametrize(
    ("body", "thought"),
    [
        ({"prompt": "Q<think>\n"}, "Hm</think>\n\n"),
        ({"prompt": "Q<think>\nHm</think>"}, "\n"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, ""),
        (UNDECIDED, "<think>Hm</think>"),
        (UNDECIDED, ""),
    ],
    ids=["opened", "closed", "off", "opened by the model", "skipped by the model"],
)
def test_the_answer_is_constrained_from_any_start(plain, body, thought):
    job = prepare(plain, response_format=OBJECT, **body)
    reading = say(plain, job, plain.encode(thought) + plain.encode(ANSWER + END))
    assert (reading.reasoning, reading.content) == ("Hm" if "Hm" in thought else None, ANSWER)
    assert not {"Sure", "[", END} & legal_texts(plain, job, thought)


def test_thinking_that_is_off_can_not_be_opened(plain):
    assert "<" in legal_texts(plain, prepare(plain, response_format=OBJECT, **UNDECIDED))
    assert "<" not in legal_texts(plain, prepare(plain, response_format=OBJECT))  # The template's default is off.
    assert "<" not in legal_texts(plain, prepare(plain, response_format=OBJECT, reasoning_effort="none"))


def test_a_token_that_straddles_the_marker_is_masked_or_split(plain):
    text = prepare(plain, prompt="<think>", response_format=schema_format({"type": "string"}))
    assert {">", "x"} <= legal_texts(plain, text, "Hm</think")
    assert '>"' not in legal_texts(plain, text, "Hm</think")
    assert '>"' in legal_texts(plain, text, "Hm</thin")
    free = say(plain, prepare(plain, prompt="<think>"), [9617, 17400, 22875, *plain.encode(f'hi"{END}')])
    assert free.content == '"hi"'


def test_an_answer_may_begin_like_the_opener():
    model = deploy("granite")
    job = prepare(model, guided_choice=["Here", "Here is one", "No"])
    for choice in ("Here", "Here is one"):
        assert say(model, job, choice + END).content == choice
    assert legal_texts(model, job, "Here is ") == {"m", "o"}
    assert legal_texts(model, job, "Here is m") == {"y"}


def test_whitespace_after_the_close_is_bounded_and_dropped():
    model = deploy("qwen3")
    newline = model.encode("\n")[0]
    job = prepare(model, response_format=OBJECT)
    reading = insist(model, job, model.encode("<think>Hm</think>") + [newline] * 50)
    assert reading.tokens.count(newline) == 4
    assert reading.content.startswith('{"ok": ')


def test_a_grammar_that_starts_with_whitespace_gets_it():
    model = deploy("qwen3")
    assert insist(model, prepare(model, guided_regex=" \n[ab]"), "<think>Hm</think>").content == " \na"


def test_under_a_constraint_the_first_close_is_final():
    model = deploy("kimi_k3")
    assert "think" not in legal_texts(model, prepare(model, response_format=OBJECT), "Hm<|close|>think<|sep|><|open|>")
    again = "a<|close|>think<|sep|><|open|>response<|sep|>b<|open|>think<|sep|>"
    reading = say(model, prepare(model), again + FAMILIES["kimi_k3"].transcript("c", "d"))
    assert (reading.reasoning, reading.content, reading.causes) == ("ac", "bd", ["marker", "marker"])


def test_the_response_opener_ends_reasoning_that_was_never_closed():
    model = deploy("kimi_k3")
    reading = say(model, prepare(model, response_format=OBJECT), f"Hm<|open|>response<|sep|>{ANSWER}<|end_of_msg|>")
    assert (reading.content, reading.causes) == (ANSWER, ["implicit"])


def test_a_wrapper_closes_only_a_complete_answer():
    model = deploy("kimi_k3")
    job, start = prepare(model, response_format=OBJECT), FAMILIES["kimi_k3"].thought.format("")
    assert "<|close|>" not in legal_texts(model, job, start + ANSWER[:-1])
    assert legal_texts(model, job, start + ANSWER) == {"<|close|>", "<|end_of_msg|>"}


def test_an_answer_that_ends_like_its_wrapper_stays_whole():
    model = deploy("hunyuan_a13b")
    job = prepare(model, guided_choice=["<answer>4</answer>"])
    assert insist(model, job, "<think>Hm</think><answer>").content == "<answer>4</answer>"


def test_a_harmony_header_may_name_a_type():
    model = deploy("openai_gptoss")
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final <|constrain|>JSON<|message|>"
    job = prepare(model, response_format=OBJECT)
    assert say(model, job, f"{text}{ANSWER}<|return|>").content == ANSWER
    assert legal_texts(model, job, text) <= {"{", '{"'}


def test_a_run_of_harmony_pauses_does_not_cost_the_answer():
    model = deploy("openai_gptoss")
    job = prepare(model, guided_choice=["yes"], max_tokens=200)
    assert insist(model, job, "<|channel|>analysis<|message|>Hm" + "<|end|>" * 200).content == "yes"


def test_stop_strings_apply_to_the_answer_alone(plain):
    job = prepare(plain, prompt="<think>", stop="Total")
    reading = say(plain, job, "Total is unclear</think>Nine. Total nine")
    assert (reading.reasoning, reading.content, reading.finish_reason) == ("Total is unclear", "Nine. ", "stop")


def test_stop_parameters_never_cut_a_constrained_answer(plain):
    job = prepare(plain, prompt="Q", response_format=OBJECT, stop=["ok"], stop_token_ids=plain.encode(" true"))
    assert say(plain, job, ANSWER + END).content == ANSWER


def test_a_stop_token_ends_free_text_and_is_no_part_of_it(plain):
    reading = say(plain, prepare(plain, prompt="Q", stop_token_ids=plain.encode(".")), "One. Two")
    assert (reading.content, reading.finish_reason, len(reading.tokens)) == ("One", "stop", 2)


def test_min_tokens_holds_off_every_way_to_stop(plain):
    job = prepare(plain, prompt="Q", min_tokens=3, stop=["b"], stop_token_ids=plain.encode("."))
    assert not {END, "."} & legal_texts(plain, job, "a b")
    assert {END, "."} <= legal_texts(plain, job, "a b c")
    assert say(plain, job, "a b c b d").content == "a b c "


def test_ignore_eos_runs_to_max_tokens(plain):
    reading = say(plain, prepare(plain, prompt="Q", ignore_eos=True, max_tokens=3), f"a{END}b")
    assert (reading.content, reading.finish_reason) == ("ab", "length")


@pytest.mark.parametrize("wish", [{"min_tokens": 50}, {"ignore_eos": True}], ids=str)
def test_a_finished_grammar_wins_over_the_wish_to_go_on(wish):
    model = deploy("qwen3")
    reading = insist(model, prepare(model, prompt="Q", guided_regex="a{1,5}", **wish), "")
    assert (reading.content, reading.finish_reason) == ("aaaaa", "stop")


def test_prose_is_forced_into_a_call_or_the_response_format(plain):
    job = prepare(plain, tools=[tool("wait")], response_format=OBJECT, reasoning_effort="none")
    assert {text[0] for text in legal_texts(plain, job)} == {"<", "{"}
    call, answer = insist(plain, job, "<Sure thing"), insist(plain, job, "{Sure thing")
    assert (call.content, call.calls) == (None, [("wait", {})])
    assert (json.loads(answer.content).keys(), answer.calls) == ({"ok"}, [])


def test_an_answer_beside_tools_may_quote_their_opener():
    model = deploy("qwen3")
    job = prepare(model, tools=[tool("wait")], response_format=schema_format({"type": "string"}))
    assert say(model, job, f'"a <tool_call> b"{END}').content == '"a <tool_call> b"'


def test_no_budget_cuts_into_a_call_that_began_within_it(plain):
    arguments = {"text": "one 🧭 two " * 3}
    call = f'\n{{"name": "note", "arguments": {json.dumps(arguments, ensure_ascii=False)}}}\n</tool_call>{END}'
    thought = plain.encode("So it is")
    script = thought + plain.encode("<tool_call>") + plain.encode(call)
    body = {"tools": [tool("note", text={"type": "string"})], "reasoning_effort": "low"}
    for budget in range(31):
        reading = insist(plain, prepare(plain, thinking_token_budget=budget, **body), script)
        cause = "implicit" if budget > len(thought) else "budget"
        assert (reading.causes, reading.calls) == ([cause], [("note", arguments)])
        assert plain.spell(reading.tokens).count("</think>") == (cause == "budget")


@pytest.mark.parametrize("limit", [{"thinking_token_budget": 6}, {"max_tokens": 30, "min_answer_tokens": 14}], ids=str)
def test_false_starts_of_a_call_do_not_put_off_the_budget(limit):
    model = deploy("olmo3")
    reading = insist(model, prepare(model, tools=[tool("wait")], **limit), "<tool" * 20)
    assert reading.causes == ["budget"]
    assert reading.reasoning_tokens <= 15


def test_parallel_tool_calls_false_allows_one_call():
    model = deploy("qwen3")
    job = prepare(model, tools=[tool("wait")], parallel_tool_calls=False)
    assert legal_texts(model, job, '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>') == {END}


def test_a_closing_sequence_is_forced_text():
    model = deploy("qwen3")
    guide = open_guide(model, prepare(model, thinking_token_budget=1, guided_choice=["yes"]))
    for token in model.encode("<think>x"):
        guide.advance(token)
    assert (guide.forced_bytes(), guide.may_be_slow) == (b"\n</think>\n\n", False)
    for token in model.encode("\n</think>\n\n"):
        guide.advance(token)
    assert (guide.forced_bytes(), guide.may_be_slow) == (b"yes", True)


def test_advancing_and_reasoning_never_touch_the_matcher():
    model = deploy("qwen3")
    guide = Guide(prepare(model, response_format=OBJECT), model.output_format, lambda _: pytest.fail("opened"))
    for token in model.encode("<think>Hm"):
        guide.advance(token)
    assert not legal_next(model, guide)[model.encode(END)[0]]
    with guide.tentative():
        for token in model.encode(f"</think>{ANSWER}{END}"):
            guide.advance(token)
        assert guide.finish == "stop"


def test_a_logged_token_that_the_grammar_refuses_is_an_error():
    model = deploy("qwen3")
    guide = open_guide(model, prepare(model, prompt="Q", guided_choice=["yes"]))
    guide.advance(model.encode("n")[0])
    with pytest.raises(RequestError):
        legal_next(model, guide)


@pytest.mark.parametrize("name", ["qwen3", "kimi_k3", "openai_gptoss", "granite", "hunyuan_a13b"])
def test_drafts_leave_no_trace_and_a_resumed_guide_agrees(name):
    model, rng = deploy(name), random.Random(name)
    job = prepare(model, response_format=OBJECT, thinking_token_budget=9)
    script = model.encode(FAMILIES[name].transcript("Hm", ANSWER))
    guide, transitions = open_guide(model, job), []
    for position, token in enumerate(script):
        with guide.tentative():
            for draft in script[position : position + rng.randrange(6)]:
                guide.advance(draft)
            for _ in range(4):
                if not guide.finish:
                    guide.advance(int(rng.choice(legal_next(model, guide).nonzero()[0])))
        resumed = open_guide(model, job)
        for logged in script[:position]:
            resumed.advance(logged)
        assert np.array_equal(legal_next(model, guide), legal_next(model, resumed))
        assert guide.forced_bytes() == resumed.forced_bytes()
        guide.advance(token)
        transitions += guide.take_transitions()
    assert (guide.finish, len(transitions)) == ("stop", 1)


def test_a_row_is_never_empty_even_if_every_token_stops():
    model = deploy("qwen3")
    job = model.admit(prompt="Q", min_tokens=2, max_tokens=3)
    stops = {"stop_token_ids": tuple(range(len(model.vocabulary)))}
    job = job.model_copy(update={"sampling": job.sampling.model_copy(update=stops)})
    assert generate(model, job, np.argmax).finish_reason == "stop"
