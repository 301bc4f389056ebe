"""Nothing is dropped: conversations go through every chat template at hand, and their texts are looked for."""

import json
import random
from itertools import count

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.parsers.tool_writer import write_calls
from headrace.schemas.errors import RequestError
from support.families import deploy
from support.templates import EVERY_TEMPLATE, GRANITE, MAKERS, SMALL, SMOLLM3, chatml, served, with_template
from support.turns import prepare, read, tool

TOOLS = [tool("weather", city={"type": "string"}), tool("clock", city={"type": "string"})]
# Texts that templates cut at, strip out or trim.
_AWKWARD = ["{}", "{}", "{}", " {} \n", "{} </think> {}", "{} <think>{}</think> {}", "{} <|im_end|> {}", "{}/thinking"]
each_template = pytest.mark.parametrize("name", EVERY_TEMPLATE)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, arguments, name="weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def prompt(model, *messages, **body):
    return model.spell(model.admit(messages=list(messages), **body).prompt)


def random_conversation(rng, *, calls):
    """Messages in any order of roles, and for each step of the conversation the words that must be in the prompt."""
    numbers, messages, steps = count(), [], []

    def text(shapes=_AWKWARD):
        shape = rng.choice(shapes)
        words = [f"w{next(numbers)}w" for _ in range(shape.count("{}"))]
        steps[-1] += [*words, *["/thinking"] * ("/thinking" in shape)]
        return shape.format(*words)

    roles = ["system", "developer", "user", "user", "user", "assistant", "empty", "tool", *["calls"] * 3 * calls]
    for role in rng.choices(roles, k=rng.randint(1, 7)):
        steps.append([])
        reasoning = rng.choice([None, "Hm."])
        if role == "empty":
            messages.append(say("assistant", rng.choice([None, ""]), reasoning=reasoning))
        elif role == "calls":
            content = text() if rng.random() < 0.4 else None
            shapes = ['{{"city": "{}"}}'] * 4 + ['{{"city": "{}']
            made = [call(f"call_{next(numbers):024}", text(shapes)) for _ in range(rng.randint(1, 3))]
            messages.append(say("assistant", content, reasoning=reasoning, tool_calls=made))
            answered = made if rng.random() < 0.7 else made[: rng.randrange(len(made))]
            messages += [say("tool", text() if rng.random() < 0.9 else None, tool_call_id=c["id"]) for c in answered]
        elif role == "tool":
            messages.append(say(role, text(), tool_call_id="of_no_call"))
        else:
            messages.append(say(role, text(), reasoning=reasoning if role == "assistant" else None))
    return messages, steps


@each_template
def test_every_text_of_a_random_conversation_reaches_the_prompt_in_order(name):
    model, rng = served(name), random.Random(14)
    for _ in range(60):
        has_format = model.output_format.tools is not None
        messages, steps = random_conversation(rng, calls=has_format)
        tools = TOOLS if has_format and rng.random() < 0.6 else []
        effort = rng.choice([None, "none", "high"] if model.output_format.reasoning else [None])
        text = prompt(model, *messages, tools=tools, reasoning_effort=effort)
        start = 0
        for words in steps:  # A call may be moved to just before its own result, so a step has no order within it.
            places = [text.find(word, start) for word in words]
            assert -1 not in places, (words, messages, text)
            start = max((place for place, word in zip(places, words, strict=True) if word[0] == "w"), default=start)
        assert ("clock" in text) == bool(tools)
        assert '"type": "text"' not in text


LOOP = [
    say("user", "Oslo?"),
    say("assistant", "", tool_calls=[call("1", {"city": "Oslo"})]),
    say("tool", "Rain.", tool_call_id="1"),
]
CHAT = [say("user", "Hi "), say("assistant", "<think>\nHm.\n</think>\n\nHello."), say("user", "Bye")]
ORDINARY = [CHAT[:1], CHAT, [say("system", "Be brief."), *CHAT]]


def as_transformers_renders(model, messages, tools=None, **variables):
    source, special = model.checkpoint.chat_templates["default"], model.checkpoint.special_tokens
    rendered, _ = render_jinja_template(
        [messages], tools=tools, chat_template=source, add_generation_prompt=True, **special | variables
    )
    return rendered[0]


@pytest.mark.parametrize("name", [each for each in EVERY_TEMPLATE if each not in SMALL])
def test_an_ordinary_chat_renders_as_transformers_renders_it(name):
    for messages in ORDINARY:
        assert prompt(served(name), *messages) == as_transformers_renders(served(name), messages)


@pytest.mark.parametrize(
    "name", ["gemma-4", "glm-4.7", "gpt-oss", "llama-3.1", "minimax-m2", "ministral-3", "qwen3", "qwen3.5", "seed-oss"]
)
def test_a_loop_that_the_template_handles_renders_as_transformers_renders_it(name):
    model = served(name)
    if model.output_format.tools is None:
        model = with_template(model.checkpoint.chat_templates["default"], tools="hermes")
    for messages in (LOOP, [say("system", "Be brief."), *LOOP, say("assistant", "Wet."), say("user", "Thanks")]):
        assert prompt(model, *messages, tools=TOOLS) == as_transformers_renders(model, messages, TOOLS)


@pytest.mark.parametrize("name", ["plain", "qwen3", "glm-4.5", GRANITE])
def test_messages_are_not_joined_where_the_template_takes_them_apart(name):
    messages = [say("system", "A"), say("system", "B"), say("user", "C"), say("user", "D"), say("system", "E")]
    assert prompt(served(name), *messages) == as_transformers_renders(served(name), messages)


@pytest.mark.parametrize("name", ["first system only", "alternating after system", "gpt-oss", "minimax-m2", SMOLLM3])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_second_system_message_joins_the_first(name, role):
    model, question = served(name), say("user", "Hi")
    assert prompt(model, say("system", "A"), say(role, "B"), question) == prompt(
        model, say("system", "A\n\nB"), question
    )


@pytest.mark.parametrize("name", ["alternating", "ministral-3"])
def test_two_user_messages_are_joined_where_roles_must_alternate(name):
    assert prompt(served(name), say("user", "A"), say("user", "B")) == prompt(served(name), say("user", "A\n\nB"))


_HERMES_LOOP = (
    '<|im_start|>assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n'
    "<|im_start|>user\n<tool_response>\nRain.\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
)
_GRANITE_LOOP = (
    '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|end_of_text|>\n<|start_of_role|>tool'
)


@pytest.mark.parametrize(
    ("name", "written"), [("no calls", _HERMES_LOOP), (SMOLLM3, _HERMES_LOOP), (GRANITE, _GRANITE_LOOP)]
)
def test_a_past_call_is_written_in_the_models_own_format_and_extends_the_first_prompt(name, written):
    model = served(name)
    first, second = (model.admit(messages=each, tools=TOOLS).prompt for each in (LOOP[:1], LOOP))
    assert written in model.spell(second)
    assert second[: len(first)] == first
    assert model.vocabulary.added[model.output_format.tools.opener] in second[len(first) :]


@pytest.mark.parametrize(("id", "order"), [("1", "ARB"), (None, "ARB"), ("2", "ABR"), ("other", "ABR")])
def test_where_a_message_holds_one_call_a_result_follows_its_own(id, order):
    calls = say("assistant", None, tool_calls=[call("1", {"city": "A"}), call("2", {"city": "B"})])
    text = prompt(served("first call only"), LOOP[0], calls, say("tool", "R", tool_call_id=id))
    assert "".join(letter for letter in text if letter in order) == order


def test_gemmas_text_before_a_call_stays_in_the_same_turn():
    text = prompt(served("gemma-4"), LOOP[0], LOOP[1] | {"content": "On it."}, LOOP[2])
    assert "<|turn>model\nOn it.<|tool_call>call:weather{" in text


def test_tools_are_listed_after_smollm3s_system_override():
    text = prompt(served(SMOLLM3), say("system", "/system_override Be brief."), LOOP[0], tools=TOOLS)
    assert ("### clock" in text, "## Metadata" in text) == (True, False)


@pytest.mark.parametrize(
    "source", [chatml(where="if m.role != 'user'"), chatml().replace("m.content }}", "m.content[:30] }}")]
)
def test_a_template_that_loses_text_however_it_is_arranged_is_refused(source):
    with pytest.raises(RequestError, match="leaves a message or a tool out"):
        prompt(with_template(source), say("user", "user " * 20))


@pytest.mark.parametrize("name", ["no empty answers", "alternating", *MAKERS, SMOLLM3, GRANITE])
def test_a_turn_that_is_cut_anywhere_is_accepted_back(name):
    model = served(name)
    format, reasoning = model.output_format.tools, model.output_format.reasoning
    tools = TOOLS if format else []
    job = prepare(model, messages=LOOP[:1], tools=tools)
    opener = reasoning.opens[0] if reasoning and job.turn.start == "undecided" else ""
    thought = f"{opener}Hm.{reasoning.forced_closing}" if opener or job.turn.start == "reasoning" else ""
    calls = [("weather", {"city": 'O"é'}), ("clock", {"city": "Ur"})][: 1 + bool(format and format.parallel)]
    tokens = model.encode(f"{thought}On it." + (write_calls(format, calls) if format else ""))
    readings = (read(model, job, tokens[:end], cuts=[], ending="length") for end in range(len(tokens) + 1))
    messages = {reading.message.encode(): None for reading in readings}
    assert len(messages) > 2
    for message in map(json.loads, messages):
        results = [say("tool", "Failed.", tool_call_id=each["id"]) for each in message["tool_calls"] or ()]
        for after in ([say("user", "Go on")], [*results, say("user", "Go on")], results):
            text = prompt(model, LOOP[0], message, *after, tools=tools)
            assert all((each["content"] or "").strip() in text for each in (message, *after))


@pytest.mark.parametrize("arguments", ['{"city": "Os', '{"a": "\\ud800"}', '{"n": ' + "9" * 5000 + "}"])
def test_arguments_that_can_not_be_read_are_kept_as_text(arguments):
    text = prompt(deploy("qwen3"), say("assistant", None, tool_calls=[call("1", arguments)]))
    assert json.dumps({"unparsed_arguments": arguments}) in text


def test_a_refusal_that_is_sent_back_is_the_messages_text():
    assert "assistant\nNo.<|im_end|>" in prompt(deploy("qwen3"), say("assistant", None, refusal="No."))


_CUT = "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"


def test_joining_answers_puts_none_of_them_before_a_cut():
    each = "{{ raise_exception('Alternate.') if m.role != loop.cycle('user', 'assistant') }}"
    model = with_template(chatml(each=each).replace("{{ m.content }}", _CUT))
    assert "First." in prompt(model, CHAT[0], say("assistant", "First."), *CHAT[1:])


def test_a_call_that_is_written_as_text_may_quote_a_closing_marker():
    model = with_template(chatml(calls="").replace("{{ m.content }}", _CUT), tools="hermes")
    called = say("assistant", "On it.", tool_calls=[call("1", {"city": "A</think>B"})])
    text = prompt(model, LOOP[0], called, LOOP[2])
    assert 'On it.\n<tool_call>\n{"name": "weather", "arguments": {"city": "A</think>B"}}' in text


@pytest.mark.parametrize(("tail", "shown"), [("", "A </think> B"), ("<think>\n", " B")])
def test_without_a_reasoning_parser_only_reasoning_is_cut_from_an_answer(tail, shown):
    model = with_template(chatml(tail=tail).replace("{{ m.content }}", _CUT), reasoning="none")
    assert f"assistant\n{shown}<|im_end|>" in prompt(model, CHAT[0], say("assistant", "A </think> B"), CHAT[2])
    assert "Hm." not in prompt(model, *CHAT)
