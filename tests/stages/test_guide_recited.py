"""Real weights through admission, compile, the engine and detokenize: trained two-layer models, and SmolLM2."""

import pytest

from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.engine import Engine
from headrace.stages.decode.model import ModelOptions, load_model
from support import ROOT, SMOL
from support.families import FAMILIES, Deployment
from support.recite import CALLS, build_reciter
from support.scripted import drain
from support.turns import matchers, prepare, read, schema_format, tool


@pytest.mark.parametrize("name", CALLS)
def test_a_reciter_reasons_answers_and_calls(name, tmp_path):
    family = FAMILIES[name]
    asked = {"messages": [{"role": "user", "content": "2+2"}]}
    calling = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [tool("sky", at={"type": "string"})]}
    checkpoint = build_reciter(tmp_path, name, [(asked, family.transcript("Add.", '{"n": 4}')), (calling, CALLS[name])])
    deployment = Deployment(checkpoint, family.reasoning, family.tools, max_model_len=512)
    schema = schema_format(tool("answer", n={"type": "integer"})["function"]["parameters"])
    bodies = {"free": asked, "json": asked | {"response_format": schema}, "call": calling}
    jobs = {key: prepare(deployment, **body) for key, body in bodies.items()}
    model = load_model(checkpoint, ModelOptions(max_model_len=512, kv_cache_bytes=2**22, threads=1))
    engine = Engine(model, deployment.output_format, matchers(deployment.vocabulary).open)
    for key, job in jobs.items():
        engine.add(key, job)

    turns = {key: read(deployment, jobs[key], each.tokens, ending=each.finish) for key, each in drain(engine).items()}

    for key in ("free", "json"):
        assert (turns[key].reasoning, turns[key].content, turns[key].finish_reason) == ("Add.", '{"n": 4}', "stop")
    call = turns["call"]
    assert (call.reasoning, call.calls, call.finish_reason) == ("Ask.", [("sky", {"at": "Oslo"})], "tool_calls")


def test_smollm2_calls_the_named_tool_and_not_the_one_it_is_asked_for():
    checkpoint = Checkpoint.open(SMOL, weights=True, chat_template=ROOT / "examples" / "smollm2-tools.jinja")
    deployment = Deployment(checkpoint, max_model_len=512)
    door = {"enum": ["front", "back"]}
    job = prepare(
        deployment,
        messages=[{"role": "user", "content": "Open the back door."}],
        tools=[tool("lock_door", door=door), tool("open_door", door=door)],
        tool_choice={"type": "function", "function": {"name": "lock_door"}},
        reasoning_effort="low",
        thinking_token_budget=4,
        temperature=0,
    )
    model = load_model(checkpoint, ModelOptions(max_model_len=512, kv_cache_bytes=2**26, threads=1))
    engine = Engine(model, deployment.output_format, matchers(deployment.vocabulary).open)
    engine.add("door", job)

    outcome = drain(engine)["door"]

    turn = read(deployment, job, outcome.tokens, ending=outcome.finish)
    [(name, arguments)] = turn.calls
    assert (name, turn.causes, turn.finish_reason) == ("lock_door", ["budget"], "tool_calls")
    assert arguments["door"] in door["enum"]
