"""The client commands, the examples and the published schemas, against a small model that reasons and calls a tool."""

import io
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import jsonschema
import pytest

from headrace import SyncClient
from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.pipeline.cli import display, tail
from headrace.pipeline.client import calls
from headrace.schemas.subjects import Subjects
from support.client_commands import HEADRACE, run, started
from support.cluster import Cluster
from support.families import FAMILIES
from support.proxy import relay_to
from support.recite import build_reciter
from support.turns import tool

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
QWEN = FAMILIES["qwen3"]
ESCAPE = "\x1b]0;x\x07red"
# No worker of this cluster has a rank, so a pinned request stays open.
PINNED = {"prompt": "secret", "data_parallel_rank": 0}
COLOUR = {"type": "object", "properties": {"é": {"enum": ["teal"]}}, "required": ["é"], "additionalProperties": False}


def chat(text, *later, **fields):
    return {"messages": [{"role": "user", "content": text}, *later], **fields}


WEATHER = [tool("weather", city={"type": "string"})]
CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CALLED = (
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Oslo: rain, 7 C"},
)
LESSONS = [
    (chat("Hi"), QWEN.transcript("Greet.", "Hello!")),
    (chat("Paint"), QWEN.transcript("Hm.", ESCAPE)),
    (chat("Give the person as JSON. Bo"), QWEN.transcript("Ok.", '{"name": "Bo", "age": 7, "city": "Ur"}')),
    (
        chat("Oslo?", tools=WEATHER),
        QWEN.transcript("Look.", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'),
    ),
    (chat("Oslo?", *CALLED, tools=WEATHER), QWEN.transcript("Wet.", "It rains.")),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_reciter(tmp_path_factory.mktemp("reciter"), "qwen3", LESSONS).folder


@pytest.fixture(scope="module")
def cluster(broker_url, model):
    with Cluster(broker_url, model, reasoning_parser=QWEN.reasoning, tool_call_parser=QWEN.tools) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture
def tenant(request, monkeypatch):
    monkeypatch.setenv("HEADRACE_TENANT", request.node.originalname[:100])
    return request.node.originalname[:100]


@pytest.fixture
def client(cluster, tenant):
    with SyncClient(cluster.url, prefix=cluster.prefix, tenant=tenant) as client:
        yield client


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def subjects_of(cluster, tenant):
    """Every stored subject that names the tenant, in the streams that hold users' text."""

    async def look():
        async with connect(Auth(cluster.url), Subjects(cluster.prefix), name="test") as connection:
            streams = [stream for kind, stream in Streams(connection).by_kind.items() if kind != "work"]
            return {each for stream in streams for each in await stream.counts(">") if tenant in each.split(".")}

    return anyio.run(look)


def test_ask_keeps_reasoning_apart_from_the_answer(cluster):
    for ran in (run(cluster, "ask", "Hi"), run(cluster, "ask", stdin="Hi\r\n".encode("utf-16"))):
        assert (ran.status, ran.out, ran.err.split()) == (0, "Hello!\n", ["[reasoning]", "Greet."])
    events = json_lines(run(cluster, "ask", "Hi", "--json").out)
    assert (events[0]["type"], events[-1]["finish_reason"]) == ("accepted", "stop")
    called = run(cluster, "ask", "Oslo?", "--body", "-", stdin=json.dumps({"tools": WEATHER}).encode())
    assert called.out == '[call weather] {"city": "Oslo"}\n'


def test_standard_input_follows_the_prompt_and_verbose_gives_the_timings(cluster):
    def prompt_tokens(*arguments, **options):
        said = run(cluster, "ask", "--verbose", "--max-tokens", 1, *arguments, **options).err
        assert re.search(r"timings: queued [\d,]+ ms, first token [\d,]+ ms, total [\d,]+ ms", said)
        return re.search(r"prompt: (\d+) tokens", said)[1]

    joined, alone = prompt_tokens("Sum up\n\nA text"), prompt_tokens("Sum up")
    assert prompt_tokens("Sum up", stdin=b"A text\r\n") == joined != alone
    assert prompt_tokens("Sum up", "--no-stdin", stdin=b"A text") == alone


def test_a_flag_overrides_the_body_however_that_spells_the_field(cluster):
    body = json.dumps({"guided_choice": ["no"], "max_completion_tokens": 1, "reasoning_budget_tokens": 7}).encode()
    flags = ("--choice", "Hello!", "--max-tokens", 50, "--thinking-token-budget", 30)
    assert run(cluster, "ask", "Hi", "--body", "-", *flags, stdin=body).out == "Hello!\n"


@pytest.mark.parametrize(("fields", "status"), [({"regex": "a{500}"}, 1), ({"response_format": {"type": "text"}}, 0)])
def test_a_cut_answer_is_a_failure_only_under_a_constraint(cluster, fields, status):
    ran = run(cluster, "ask", "Hi", "--body", "-", "--max-tokens", 3, stdin=json.dumps(fields).encode())
    assert (ran.status, "was cut off" in ran.err) == (status, True)


def test_a_terminal_gets_control_characters_spelled_out_and_a_pipe_gets_them_as_they_are(cluster):
    assert run(cluster, "ask", "Paint", terminal=True).out == "\\x1b]0;x\\x07red\n"
    assert run(cluster, "ask", "Paint").out == f"{ESCAPE}\n"


def test_a_pipe_gets_utf_8_whatever_the_locale():
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    display.write('{"é": "🧭"}', pipe)
    assert json.loads(pipe.buffer.getvalue()) == {"é": "🧭"}


SCHEMA_FILES = {
    "plain": json.dumps(COLOUR, ensure_ascii=False).encode(),
    "from Notepad": json.dumps(COLOUR, ensure_ascii=False, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "from PowerShell": ("\r\n" + json.dumps(COLOUR, ensure_ascii=False) + "\r\n\r\n").encode("utf-16"),
    "named": json.dumps({"name": "colour", "strict": True, "schema": COLOUR}).encode(),
    "a response_format": json.dumps({"type": "json_schema", "json_schema": {"schema": COLOUR}}).encode(),
    "in an array": json.dumps([COLOUR]).encode(),
}


@pytest.mark.parametrize("data", SCHEMA_FILES.values(), ids=SCHEMA_FILES)
def test_a_schema_file_means_the_same_however_it_was_saved(cluster, tmp_path, data):
    (file := tmp_path / "schema.json").write_bytes(data)
    assert run(cluster, "ask", "Hi", "--schema", file).out == '{"é": "teal"}\n'
    assert run(cluster, "check", file).out.startswith("ok: enforced by ")


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "said"),
    [
        (["ask", "Hi", "--regex", "("], b"", 1, "grammar_invalid in compile"),
        (["ask", "Hi", "--temperature", "-1"], b"", 1, "`temperature`"),
        (["ask", "Hi", "--regex", "a{500}", "--max-tokens", "30", "--json"], b"", 1, "before it met its constraint"),
        (["ask", "Hi", "--regex", "a", "--choice", "b"], b"", 2, "give one of"),
        (["ask", "Hi", "--id", "a.*"], b"", 2, "The id must be"),
        (["ask", "Hi", "--schema", "absent.json"], b"", 2, "absent.json"),
        (["ask"], b"", 2, "standard input is empty"),
        (["tail", "--tenant", ">"], b"", 2, "The tenant must be"),
        (["tail", "--prefix", "absent"], b"", 2, "no deployment under the prefix absent"),
        (["purge", "x", "--prefix", "absent"], b"", 2, "no deployment under the prefix absent"),
        (["check", "-"], b'{\n"type": }', 2, "not JSON: see line 2"),
        (["check", "-"], b'{"title": "caf\xe9"}', 2, "save the file as UTF-8"),
        (["check", "-", "--kind", "grammar"], b"root ::= missing", 1, "`missing`"),
        (["check", "-"], b'{"prompt": "x", "max_token": 1}', 1, "`max_token`"),
        (["check", "-"], b'{"name": "Ada", "age": 36}', 2, "any JSON would fit"),
        (["ask", "Hi", "--schema", "-"], b'{"name": "f", "parameters": {"type": "object"}}', 2, "any JSON would fit"),
        (["cancel"], b"", 2, "give either ids, or --all"),
        (["purge", "--all"], b"", 2, "add --yes"),
    ],
)
def test_a_fault_gets_one_line_and_a_status(cluster, arguments, stdin, status, said):
    ran = run(cluster, *arguments, stdin=stdin)
    assert (ran.status, ran.err.count("\n")) == (status, 1)
    assert said in ran.err


def test_check_names_what_only_the_final_check_holds(cluster):
    schema = json.dumps({"type": "array", "items": {"type": "string"}, "uniqueItems": True}).encode()
    assert "checked only on the finished answer: /uniqueItems" in run(cluster, "check", "-", stdin=schema).out
    assert json.loads(run(cluster, "check", "-", "--json", stdin=schema).out)["checked_at_end"] == ["/uniqueItems"]


def test_check_prints_the_prompt_only_when_asked(cluster, client):
    body = chat("Oslo?", *CALLED, tools=WEATHER)
    assert run(cluster, "check", "-", "--prompt", stdin=json.dumps(body).encode()).out == (
        "[weather]<|im_start|>user\nOslo?<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\nOslo: rain, 7 C<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (
        "\x1b" not in run(cluster, "check", "-", "--prompt", stdin=json.dumps(chat(ESCAPE)).encode(), terminal=True).out
    )
    assert client.check(body).prompt is None


def test_ctrl_c_cancels_what_ask_sent(cluster, client, tmp_path):
    (body := tmp_path / "body.json").write_text(json.dumps(PINNED))
    with started(cluster, *HEADRACE, "ask", "--body", body, "--json") as process:
        id = json.loads(process.stdout.readline())["id"]
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "")
    assert client.attach(id).result().finish_reason == "cancelled"


def test_tail_follows_an_id_or_a_tenant(cluster, client):
    client.ask(chat("Paint"), id="first")
    assert run(cluster, "tail", "first").out == f"{ESCAPE}\n"
    assert json.loads(run(cluster, "tail", "first", "--results").out)["message"]["content"] == ESCAPE
    with started(cluster, *HEADRACE, "tail", "--replay") as process:
        client.submit(b"", id="second")
        lines = []
        while not (line := process.stdout.readline()).startswith("second 0 error invalid_request"):
            assert line.startswith("first ")
            lines.append(line)
    assert lines[-1].split()[2:4] == ["done", "stop,"]
    assert "\x1b" not in "".join(lines)


def test_tail_says_that_it_waits_for_an_id_and_then_follows_it(cluster, client, monkeypatch):
    monkeypatch.setattr(tail, "STALL_NOTICE_S", 0)
    monkeypatch.setattr(tail, "note", lambda message: (notes.append(message), client.submit(chat("Hi"), id="late")))
    notes = []
    assert run(cluster, "tail", "late", "--wait").out == "Hello!\n"
    assert notes == [f"the tenant {client.tenant} has no events for late yet; waiting for them"]


def test_status_as_tables_as_json_and_live(cluster, model):
    tables = run(cluster, "status").out
    status = json.loads(run(cluster, "status", "--json").out)
    assert status["model"] == str(model)
    assert all(word in tables for word in (str(model), "KV use", "tokens/s", *status["queues"]))
    assert "chat template: thinking: set by enable_thinking" in tables
    assert all(worker["worker"] in tables for worker in status["workers"])
    with started(cluster, *HEADRACE, "status", "--watch", "--json") as process:
        assert [json.loads(process.stdout.readline())["model"] for _ in range(2)] == [str(model)] * 2


def test_cancel_takes_an_id_or_a_whole_tenant_and_leaves_others_alone(cluster, client):
    one, *rest = [client.submit(PINNED) for _ in range(4)]
    with SyncClient(cluster.url, prefix=cluster.prefix, tenant="bystander") as other:
        bystander = other.submit(PINNED)
        assert run(cluster, "cancel", one.id).status == 0
        assert one.result().finish_reason == "cancelled"
        assert run(cluster, "cancel", "--all").status == 0
        assert [handle.result().finish_reason for handle in rest] == ["cancelled"] * 3
        with pytest.raises(TimeoutError):
            bystander.result(timeout=0.1)


def test_purge_ends_what_is_open_and_leaves_nothing(cluster, client, tenant):
    kept = client.ask(chat("Hi"), id="kept")
    client.ask(chat("Hi"), id="gone")
    assert run(cluster, "purge", "gone").out.startswith("purged gone")
    assert {subject.rpartition(".")[2] for subject in subjects_of(cluster, tenant)} == {"kept"}
    assert client.ask(chat("Paint"), id="gone").message.content == ESCAPE

    events = client.submit(PINNED).events()
    next(events)
    assert run(cluster, "purge", "--all", stdin=b"n\n", terminal=True).status == 1
    assert client.attach("kept").result() == kept
    assert run(cluster, "purge", "--all", "--yes").status == 0
    assert next(events).finish_reason == "cancelled"
    assert subjects_of(cluster, tenant) == set()


def test_with_no_stage_running_ask_says_so_and_purge_still_works(broker_url, model, monkeypatch):
    monkeypatch.setattr(calls, "_NO_RESPONDERS_S", 0)
    with Cluster(broker_url, model) as idle:
        idle.start("detokenize").kill()
        assert "no stage is running" in run(idle, "status").err
        with started(idle, *HEADRACE, "ask", "Hi", "--id", "waits") as process:
            assert "not running: admission, compile, decode, detokenize" in process.stderr.readline()
        assert subjects_of(idle, "default") == {f"{idle.prefix}.requests.default.waits"}
        assert run(idle, "purge", "--all", "--yes").status == 0
        assert subjects_of(idle, "default") == set()


async def test_an_outage_gets_one_note_and_its_end_another(cluster, client):
    client.ask(chat("Hi"))
    async with relay_to(cluster.url) as relay:
        with started(cluster, *HEADRACE, "tail", "--replay", "--nats-url", relay.url) as process:
            assert "accepted" in await anyio.to_thread.run_sync(process.stdout.readline)
            for change, said in ((relay.cut, "lost the broker at"), (relay.mend, "the broker at")):
                change()
                assert (await anyio.to_thread.run_sync(process.stderr.readline)).startswith(f"headrace: {said}")


def test_the_commands_need_none_of_the_servers_packages(cluster, tmp_path):
    absent = ["torch", "transformers", "tokenizers", "numpy", "jinja2", "prometheus_client", "starlette", "psutil"]
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); from headrace import *; "
    program += "from headrace.pipeline.cli import dashboard, main; main()"
    (source := tmp_path / "in.jsonl").write_text(json.dumps(chat("Hi")))
    with started(cluster, sys.executable, "-c", program, "batch", source, "-o", tmp_path / "out.jsonl") as process:
        assert process.wait() == 0, process.stderr.read()
    assert "Hello!" in (tmp_path / "out.jsonl").read_text()


def output_of(cluster, *command, **options):
    with started(cluster, *command, **options) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def test_the_plain_nats_examples(cluster, client):
    with started(cluster, sys.executable, EXAMPLES / "subscriber.py") as subscriber:
        assert subscriber.stdout.readline() == "listening\n"
        id = output_of(cluster, sys.executable, EXAMPLES / "publisher.py", "Hi").strip()
        events = list(client.attach(id).events())
        heard = [subscriber.stdout.readline().split()[:3] for _ in events]
    assert heard == [[id, str(event.seq), event.type] for event in events]

    with started(cluster, sys.executable, EXAMPLES / "results_consumer.py") as consumer:
        first = json.loads(consumer.stdout.readline())
        client.ask(chat("Paint"), id="later")
        assert json.loads(consumer.stdout.readline())["id"] == "later"
    assert (first["id"], first["message"]["content"], first["metadata"]) == (id, "Hello!", {"from": "publisher"})


def test_the_extraction_example(cluster):
    assert output_of(cluster, sys.executable, EXAMPLES / "extract.py", "Bo") == "Person(name='Bo', age=7, city='Ur')\n"


@pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="Node.js and npm are not installed")
def test_the_javascript_agent_calls_its_tool_and_answers(cluster, tmp_path):
    for name in ("agent.js", "package.json"):
        shutil.copy(EXAMPLES / "agent" / name, tmp_path)
    install = ["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline"]
    subprocess.run(install, cwd=tmp_path, check=True, capture_output=True)
    assert json_lines(output_of(cluster, "node", "agent.js", "Oslo?", cwd=tmp_path)) == [
        {"called": "weather", "returned": "Oslo: rain, 7 C"},
        {"answer": "It rains."},
    ]


def test_what_a_cluster_sends_fits_the_published_schemas(cluster, client):
    def fits(name, value):
        schema = json.loads((ROOT / "docs" / "schemas" / f"{name}.json").read_text())
        jsonschema.Draft202012Validator(schema).validate(json.loads(value.encode()))

    types = set()
    for body in (chat("Hi", logprobs=True, top_logprobs=1), chat("Oslo?", tools=WEATHER), b""):
        handle = client.submit(body)
        for event in handle.events():
            fits("event", event)
            types.add(event.type)
        fits("result", handle.result(check=False))
        fits("check-answer", client.check(body))
    fits("status", client.status())
    assert len(types) == 7
