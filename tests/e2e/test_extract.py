"""`headrace extract`, and the fields that it rests on, through a real cluster."""

import csv
import json
import subprocess
import sys

import anyio
import pytest

from support import faults
from support.agent import PERSON
from support.client_commands import environment_for, run
from support.cluster import Cluster
from support.http import CHAT, asking, plain
from support.wire import eventually, wire_to

SCHEMA = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name", "age"]}


@pytest.fixture
def extract(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))

    def arguments(data, output="out.csv"):
        (tmp_path / "in.csv").write_text(data)
        return ["extract", tmp_path / "in.csv", "--schema", tmp_path / "schema.json", "-o", tmp_path / output]

    return arguments


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_documents_in_and_a_table_out_where_a_bad_row_fails_alone(agent, extract, tmp_path):
    data = f"Guests\nid;Name;Text\n007;=1+1;Ada is 36.\n008;b;{'x' * 2000}\n009;c;\n010;d;Ada again\n"
    ran = run(agent, *extract(data))
    assert (ran.status, "4 of 4 rows: 2 whole, 0 shortened, 0 cut, 2 failed" in ran.err) == (1, True)
    assert "line 4: context_length" in ran.err
    first, *others = table(tmp_path / "out.csv")
    assert 0 < float(first.pop("_confidence")) <= 1
    assert first.pop("_least_sure") in PERSON
    assert first == {
        "id": "007",
        "Name": "'=1+1",
        "Text": "Ada is 36.",
        "extracted.name": "Ada",
        "age": "36",
        "_status": "whole",
        "_shortened": "",
        "_error": "",
    }
    assert [(row["id"], row["_status"]) for row in others] == [("008", "failed"), ("009", "failed"), ("010", "whole")]
    assert not list(tmp_path.glob("out.csv.*"))


def test_a_tight_limit_shortens_and_says_where(agent, extract, tmp_path):
    ran = run(agent, *extract("text\nAda is 36.\n", "out.jsonl"), "--max-tokens", 20)
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (ran.status, row["_status"], row["_shortened"], row["_confidence"]) == (0, "shortened", "name, age", 0)
    assert "The shortest valid answer takes" in run(agent, *extract("text\nAda\n"), "--max-tokens", 5).err


def test_a_bad_schema_stops_the_run_before_it_begins(agent, extract, tmp_path):
    arguments = extract("text\nAda\n")
    (tmp_path / "schema.json").write_text('{"type": "strin"}')
    ran = run(agent, *arguments)
    assert (ran.status, "grammar_invalid" in ran.err, (tmp_path / "out.csv").exists()) == (2, True, False)


def test_a_batch_counts_cut_and_shortened_answers_apart(agent, tmp_path):
    body = asking("Ada", json_schema=SCHEMA, reasoning_effort="none")
    bodies = [body, body | {"max_tokens": 20}, body | {"max_tokens": 20, "on_length": "close"}, {}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    for _ in range(2):
        assert (
            "1 whole, 1 shortened, 1 cut, 1 failed"
            in run(agent, "batch", tmp_path / "in.jsonl", "-o", tmp_path / "out").err
        )


async def test_the_figures_are_on_the_choice_the_result_and_the_last_event(agent):
    body = asking(
        "Ada", json_schema=SCHEMA, reasoning_effort="none", max_tokens=20, on_length="close", field_confidence=True
    )
    async with plain(agent.gateway, headers={"x-api-key": "k"}) as http, wire_to(agent) as wire:
        (choice,), answer = (await http.post(CHAT, json=body)).json()["choices"], await wire.ask(body)
    for holder in (choice, answer.result, answer.ending):
        assert (holder["finish_reason"], holder["shortened"]) == ("length", ["/name", "/age"])
        assert holder["confidence"] == {"/name": 0, "/age": 0}


async def test_a_killed_run_goes_on_and_a_takeover_changes_no_figure(broker_url, tiny_model, extract, tmp_path):
    settings = {"load_model": faults.dawdling_model, "data_dir": tmp_path, "drafts": False, "lease": 1}
    arguments = [
        *extract("text\n" + "".join(f"guest {at}\n" for at in range(12))),
        "--max-tokens",
        60,
        "--concurrency",
        4,
    ]
    with Cluster(broker_url, tiny_model, **settings) as cluster:
        decode = cluster.start_all()["decode"]
        async with wire_to(cluster) as wire:
            jetstream, prefix = wire.client.jetstream(), cluster.prefix.upper()

            async def is_under_way():
                return (await jetstream.stream_info(f"{prefix}_OUT")).state.messages >= 16

            command = [sys.executable, "-P", "-m", "headrace", *map(str, arguments)]
            with subprocess.Popen(command, env=environment_for(cluster)) as first:  # noqa: ASYNC220
                await eventually(is_under_way, "some text")
                first.kill()
            decode.kill()
            (tmp_path / "hurry").touch()
            cluster.start("decode")
            assert (await anyio.run_process(command, env=environment_for(cluster))).stderr.count(b"going on") == 1
            assert (await jetstream.stream_info(f"{prefix}_RESULTS")).state.messages == 12
            resumed = table(tmp_path / "out.csv")
            await anyio.run_process(command, env=environment_for(cluster))
    assert resumed == table(tmp_path / "out.csv")
    assert [row["text"] for row in resumed] == [f"guest {at}" for at in range(12)]
    assert {row["_status"] for row in resumed} == {"shortened"}
