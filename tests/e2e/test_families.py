"""Trained two-layer models of several families through NATS, whole and with the worker killed after every token."""

import json

import pytest

from support import faults
from support.cluster import Cluster
from support.families import FAMILIES
from support.recite import CALLS, build_reciter
from support.turns import schema_format, tool
from support.wire import eventually, wire_to

THOUGHT, ANSWER = "Go \U0001f9ed north.", '{"way": "n\U0001f9edé END."}'
ASKED = {"messages": [{"role": "user", "content": "Where?"}], "max_tokens": 90}
HELD = {"response_format": schema_format(tool("answer", way={"type": "string"})["function"]["parameters"])}
CALLING = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [tool("sky", at={"type": "string"})]}


def serve(broker_url, folder, name):
    family = FAMILIES[name]
    build_reciter(folder, name, [(ASKED, family.transcript(THOUGHT, ANSWER)), (CALLING, CALLS[name])])
    parsers = {"reasoning_parser": family.reasoning, "tool_call_parser": family.tools}
    return Cluster(
        broker_url,
        folder,
        keep_logs=True,
        **parsers,
        dtype="float32",
        max_num_seqs=512,
        kv_cache_size="128MiB",
        lease=1,
    )


@pytest.mark.parametrize("name", CALLS)
async def test_a_family_reasons_answers_and_calls(broker_url, tmp_path, name):
    with serve(broker_url, tmp_path, name) as cluster:
        cluster.start_all()
        async with wire_to(cluster) as wire:
            free, held, call = [await wire.ask(body) for body in (ASKED, ASKED | HELD, CALLING)]

    for answer in (free, held):
        assert answer.types == ["accepted", "reasoning", "reasoning_end", "content", "done"]
        assert (answer.text("reasoning"), answer.text(), answer.ending["finish_reason"]) == (THOUGHT, ANSWER, "stop")
    (made,) = call.result["message"]["tool_calls"]
    pieces = [event for event in call.events if event["type"] == "tool_call"]
    assert (call.text("reasoning"), call.text(), call.ending["finish_reason"]) == ("Ask.", "", "tool_calls")
    assert (pieces[0]["call_id"], pieces[0]["name"]) == (made["id"], "sky")
    assert "".join(piece["arguments"] for piece in pieces) == made["function"]["arguments"]
    assert json.loads(made["function"]["arguments"]) == {"at": "Oslo"}


async def test_a_kill_after_any_token_gives_the_text_of_an_unbroken_run(broker_url, tmp_path):
    """The family's marker is plain text, so cuts fall inside it, as inside reasoning, a JSON string and a character."""
    bodies = {
        "greedy": ASKED | HELD,
        "seeded": ASKED | HELD | {"temperature": 1.5, "seed": 11, "thinking_token_budget": 9, "max_tokens": 50},
        "stopped": ASKED | {"stop": ["\U0001f9edé!", "END."]},
    }

    def outcome(answer):
        usage = answer.ending["usage"] | {"cached_tokens": None}
        transitions = [event["cause"] for event in answer.events if event["type"] == "reasoning_end"]
        return answer.result["message"], answer.ending["finish_reason"], usage, transitions

    with serve(broker_url, tmp_path, "olmo3") as cluster:
        first = cluster.start_all()["decode"]
        async with wire_to(cluster) as wire:
            unbroken = {name: await wire.ask(body) for name, body in bodies.items()}
            assert unbroken["greedy"].text() == ANSWER
            assert unbroken["seeded"].text("reasoning") != THOUGHT
            assert unbroken["stopped"].text() == ANSWER.partition("END.")[0]
            first.kill()

            doomed = cluster.start("decode", prepare=faults.stop_logging_at_the_cut)
            lengths = {name: answer.ending["usage"]["completion_tokens"] for name, answer in unbroken.items()}
            cuts = {f"{name}-{cut}": (name, cut) for name, length in lengths.items() for cut in range(1, length + 1)}
            for id, (name, _) in cuts.items():
                await wire.submit(bodies[name], id)
            for id, (_, cut) in cuts.items():

                async def is_at_its_cut(id=id, cut=cut):
                    return sum(len(record.get("ids", ())) for record in await wire.stored("tokens", id)) == cut

                await eventually(is_at_its_cut, f"{id} to reach its cut")
            doomed.kill()
            cluster.start("decode")

            for id, (name, _) in cuts.items():
                assert outcome(await wire.answer(id)) == outcome(unbroken[name]), id
                kinds = [record["type"] for record in await wire.stored("tokens", id)]
                assert kinds.count("claim") >= 2, id
                assert kinds.count("reasoning_end") == 1, id
