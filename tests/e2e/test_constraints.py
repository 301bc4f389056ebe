"""Bad, slow and crashing constraints beside healthy requests, through all four stages."""

import json
import os
import shutil
from contextlib import suppress

import psutil
import pytest

from support import constrained
from support.cluster import Cluster
from support.wire import eventually, wire_to

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def wanting(text, **fields):
    """A request for which the model favours `text`."""
    return {"prompt": text + "|", "temperature": 0, "max_tokens": 100, **fields}


def branching(depth, salt=0):
    """Each level's `oneOf` triples the cases."""
    levels = {
        str(level): {"oneOf": [{"$ref": f"#/$defs/{level + 1}", "minimum": level + step} for step in range(3)]}
        for level in range(depth)
    }
    return {"$defs": levels | {str(depth): {"type": "integer", "minimum": -salt}}, "$ref": "#/$defs/0"}


@pytest.fixture(scope="module")
def cluster(broker_url, tiny_model, tmp_path_factory):
    """Its model's configuration names one end token and its tokenizer another."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("disagreeing") / "model")
    (folder / "generation_config.json").unlink()
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": 0}))
    with Cluster(broker_url, folder, load_model=constrained.echoing_model) as cluster:
        compiling = cluster.launch("compile", prepare=constrained.shorten_the_compile_deadline)
        cluster.start_all("admission", "decode", "detokenize")
        compiling.wait_ready()
        yield cluster


@pytest.fixture
async def wire(cluster):
    async with wire_to(cluster) as wire:
        yield wire


def compile_children(cluster):
    """Each child's niceness, by its process."""
    (forkserver,) = psutil.Process(cluster.stages[0].pid).children()
    found = {}
    for child in forkserver.children():
        with suppress(psutil.NoSuchProcess):
            found[child] = child.nice()
    return found


async def test_bad_constraints_in_either_order_cost_only_themselves(wire):
    deep = "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000
    steps = [
        ({"regex": "[a-z]+"}, None, None),
        ({"grammar": "root ::= missing"}, "grammar_invalid", "structured_outputs.grammar"),
        ({"grammar": deep}, "grammar_too_complex", "structured_outputs.grammar"),
        ({"json": ""}, "invalid_request", "structured_outputs.json"),
        ({"json_object": False}, "invalid_request", "structured_outputs.json_object"),
        ({"choice": []}, "invalid_request", "structured_outputs.choice"),
    ]
    stream = await wire.submit(wanting("", max_tokens=400))
    await wire.seen(stream, "content")
    for constraint, code, param in steps + steps[::-1]:
        ending = (await wire.ask(wanting("fine", structured_outputs=constraint))).ending
        assert (ending.get("code"), ending.get("param")) == (code, param)
    assert (await wire.answer(stream)).ending["usage"]["completion_tokens"] == 400


async def test_pointers_that_would_outgrow_a_message_are_refused_in_a_check_and_in_a_request(broker_url, tiny_model):
    lists = {f"p{number}": {"type": "array", "uniqueItems": True} for number in range(150)}
    body = wanting("", guided_json={"properties": {"n" * 8000: {"properties": lists}}})
    # The module's cluster has a short deadline, which a busy machine would reach first.
    with Cluster(broker_url, tiny_model) as cluster:
        cluster.start_all("admission", "compile")
        async with wire_to(cluster) as wire:
            errors = (await wire.control("check.default", body))["error"], (await wire.ask(body)).ending
    for error in errors:
        assert (error["code"], error["stage"]) == ("grammar_too_complex", "compile")
        assert "checked_at_end" in error["message"]


async def test_slow_schemas_end_at_the_deadline_and_hold_up_no_other_request(cluster, wire):
    slow = [await wire.submit(wanting("1", guided_json=branching(20, salt))) for salt in range(5)]
    small, plain = await wire.ask(wanting("1", guided_json=True)), await wire.ask(wanting("plain"))
    assert (small.text(), plain.text()) == ("1", "plain")
    assert [] in [await wire.stored("results", id) for id in slow]
    for id in slow:
        (error,) = (await wire.answer(id)).events
        assert (error["code"], error["stage"], error["param"]) == ("grammar_too_complex", "compile", "guided_json")

    async def work_has_stopped():
        return not compile_children(cluster)

    await eventually(work_has_stopped, "the compile children to end")


async def test_a_compile_child_killed_in_the_middle_of_a_job_costs_that_request_only(cluster, wire):
    async def slow_children():
        return [child for child, niceness in compile_children(cluster).items() if niceness >= os.nice(0) + 7]

    body = wanting("1", guided_json=branching(20, salt=99))
    stream, doomed = await wire.submit(wanting("", max_tokens=400)), await wire.submit(body)
    (child,) = await eventually(slow_children, "a child to take the job")
    child.kill()
    (error,) = (await wire.answer(doomed)).events
    assert (error["code"], error["stage"], error["retryable"]) == ("internal", "compile", True)
    assert (await wire.ask(wanting('{"ok": true}', guided_json=FLAG))).text() == '{"ok": true}'
    assert (await wire.answer(stream)).ending["usage"]["completion_tokens"] == 400


async def test_every_spelling_of_a_constraint_is_honoured(wire):
    schema, grammar = {"enum": [1, 2]}, 'root ::= "1" | "2"'
    tag = {"type": "structural_tag", "format": {"type": "regex", "pattern": "1|2"}}
    aliases = [
        *({name: schema} for name in ("guided_json", "json_schema")),
        *({name: "1|2"} for name in ("guided_regex", "regex")),
        *({name: grammar} for name in ("guided_grammar", "grammar", "ebnf")),
        *({name: tag} for name in ("structural_tag", "response_format")),
        {"guided_choice": ["1", "2"]},
        {"structured_outputs": {"json": json.dumps(schema)}},
        {"response_format": {"type": "json_object", "schema": schema}},
    ]
    ids = [await wire.submit(wanting("a poem", **fields)) for fields in aliases]
    for id, fields in zip(ids, aliases, strict=True):
        assert (await wire.answer(id)).text() in ("1", "2"), fields
    both = await wire.ask(wanting("a poem", guided_choice=["1"], guided_regex="1"))
    assert both.ending["code"] == "invalid_request"


@pytest.mark.parametrize(("pattern", "backend"), [("[a-z ]+", "xgrammar"), ("[a-z ]{1,99}", "llguidance")])
async def test_the_tokenizers_end_token_ends_a_grammar_although_the_config_names_another(wire, pattern, backend):
    answer = await wire.ask(wanting("all done", guided_regex=pattern))
    assert answer.events[0]["backend"] == backend
    assert (answer.text(), answer.ending["finish_reason"]) == ("all done", "stop")


@pytest.mark.parametrize("layout", ["spaced", "flexible"])
async def test_a_model_that_only_wants_newlines_still_closes_its_object(wire, layout):
    answer = await wire.ask(wanting("", guided_json=FLAG, json_layout=layout))
    assert answer.ending["finish_reason"] == "stop"
    assert list(json.loads(answer.text())) == ["ok"]


async def test_a_name_that_stands_twice_is_still_a_json_object(wire):
    text = '{"a": 1, "a": 2}'
    answer = await wire.ask(wanting(text, response_format={"type": "json_object"}))
    assert (answer.text(), answer.ending["finish_reason"]) == (text, "stop")
