"""`headrace batch` against real stages."""

import json
import signal
from collections import Counter

import anyio
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from headrace import SyncClient
from headrace.pipeline.batch import runner
from headrace.pipeline.broker.auth import Auth
from headrace.pipeline.broker.connection import connect
from headrace.pipeline.broker.layout import Streams
from headrace.schemas.subjects import Subjects
from support.broker import wait_until
from support.client_commands import HEADRACE, run, started
from support.cluster import Cluster
from support.faults import instant_model


@pytest.fixture(scope="module")
def cluster(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model, load_model=instant_model) as cluster:
        cluster.start_all()
        yield cluster


class Files:
    def __init__(self, cluster, folder):
        self.cluster, self.tenant = cluster, folder.name
        self.source, self.out = folder / "in.jsonl", folder / "out.jsonl"

    @property
    def arguments(self):
        return ["batch", self.source, "-o", self.out, "--tenant", self.tenant]

    def write(self, lines):
        self.source.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))

    def run(self, *flags):
        return run(self.cluster, *self.arguments, *flags)

    def lines(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]

    def count(self):
        return self.out.read_bytes().count(b"\n") if self.out.exists() else 0

    def results(self):
        """All that the cluster has run for this tenant."""
        with SyncClient(self.cluster.url, prefix=self.cluster.prefix, tenant=self.tenant) as client:
            last = client.ask({"prompt": "last", "max_tokens": 1}).id
            results = client.follow_results(replay=True)
            return list(iter(lambda: None if (result := next(results)).id == last else result, None))


@pytest.fixture
def files(cluster, tmp_path):
    return Files(cluster, tmp_path)


def line(custom_id, tokens=3, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens, "metadata": {"row": custom_id}}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body | fields}


def tokens_in(output):
    return output["response"]["body"]["usage"]["completion_tokens"]


def test_good_and_bad_lines_each_get_their_own_line_in_order(files, tiny_model):
    files.write(
        [
            line("chat", n=2, logprobs=True, stream=True),
            "{not json",
            "",
            {"custom_id": "legacy", "url": "/v1/completions", "body": {"prompt": "x"}},
            {"prompt": "x" * 2020},
            line("typo", temprature=1),
            line("chat"),
            line("grammar", structured_outputs={"regex": "("}),
            line("many", n=0),
        ]
    )
    ran = files.run()
    chat, broken, legacy, bare, *refused = files.lines()

    assert (ran.status, ran.out) == (1, "")
    assert "3 of 8 answered, 5 failed" in ran.err
    reply = ChatCompletion.model_validate(chat["response"]["body"])
    assert (reply.model, [len(choice.logprobs.content) for choice in reply.choices]) == (str(tiny_model), [3, 3])
    assert len(Completion.model_validate(legacy["response"]["body"]).choices[0].text) == 16
    assert (bare["custom_id"], tokens_in(bare)) == ("request-4", 2048 - 2020)
    assert [(each["custom_id"], each["error"]["line"], each["error"]["param"]) for each in (broken, *refused)] == [
        (None, 2, None),
        ("typo", 6, "temprature"),
        (None, 7, "custom_id"),
        ("grammar", 8, "structured_outputs.regex"),
        ("many", 9, "n"),
    ]
    before, ran_before = files.out.read_bytes(), len(files.results())
    assert files.run().status == 1
    assert files.out.read_bytes() == before
    assert len(files.results()) == ran_before + 1  # Just the marker that `results` itself sends.
    assert sorted(path.name for path in files.out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_stopped_and_run_again_it_has_each_result_once_and_ran_nothing_twice(files, how):
    count = 120
    files.write(line(f"row{n}", 1 + n % 5) for n in range(count))
    with started(files.cluster, *HEADRACE, *files.arguments, "--concurrency", 8) as process:
        wait_until(lambda: files.count() >= count // 3, "a third of the lines")
        process.send_signal(how)
        assert process.wait() == (130 if how == signal.SIGINT else -how)
    assert files.count() < count
    with files.out.open("a") as file:
        file.write('{"id":"batch_line_12')

    assert files.run("--concurrency", 32).status == 0
    assert [(each["custom_id"], tokens_in(each)) for each in files.lines()] == [
        (f"row{n}", 1 + n % 5) for n in range(count)
    ]
    assert Counter(result.metadata["row"] for result in files.results()) == {f"row{n}": 1 for n in range(count)}


def test_a_retryable_failure_is_tried_again_in_the_run_and_in_the_next(files, monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_PAUSE_S", 0)
    files.write([line("fine"), line("late", timeout_s=1e-6)])
    assert files.run("--retries", 1).status == files.run("--retries", 0).status == 1
    assert [each["error"] and each["error"]["code"] for each in files.lines()] == [None, "timeout"]
    assert Counter(result.metadata["row"] for result in files.results()) == {"fine": 1, "late": 3}


def test_a_cancelled_line_runs_in_the_next_run_and_two_runs_cannot_share_an_output(files):
    files.write([line("pinned", data_parallel_rank=0)])
    with started(files.cluster, *HEADRACE, *files.arguments) as process:
        with SyncClient(files.cluster.url, prefix=files.cluster.prefix, tenant=files.tenant) as client:
            waiting = client.attach(next(client.follow(replay=True)).id)
            assert "another `headrace batch` is writing" in files.run().err
            waiting.cancel()
        assert process.wait() == 1
    assert files.lines()[0]["error"]["code"] == "cancelled"
    ranked = files.cluster.start("decode", data_parallel_rank=0)
    assert files.run().status == 0
    assert [tokens_in(each) for each in files.lines()] == [3]
    ranked.send(signal.SIGTERM)
    ranked.wait()


def test_a_line_that_was_cancelled_between_two_runs_is_tried_by_the_second(files):
    files.write([line("pinned", data_parallel_rank=0)])
    with SyncClient(files.cluster.url, prefix=files.cluster.prefix, tenant=files.tenant) as client:
        with started(files.cluster, *HEADRACE, *files.arguments):
            left = client.attach(next(client.follow(replay=True)).id)
        left.cancel()
        assert left.result().finish_reason == "cancelled"
    ranked = files.cluster.start("decode", data_parallel_rank=0)
    assert files.run("--retries", 0).status == 0
    assert [tokens_in(each) for each in files.lines()] == [3]
    ranked.send(signal.SIGTERM)
    ranked.wait()


def test_a_line_whose_result_has_aged_out_before_its_events_runs_again(files):
    async def drop_results():
        async with connect(Auth(files.cluster.url), Subjects(files.cluster.prefix), name="test") as connection:
            assert (
                await Streams(connection).results.purge(connection.subjects.stored("results", files.tenant, "*")) == 1
            )

    files.write([line("a")])
    for _ in range(2):  # The state of an unfinished batch, so that the second run finds the first one's request.
        files.out.write_text("")
        files.out.with_suffix(".jsonl.state").write_text('{"secret": "kept", "runs": 1}')
        assert files.run().status == 0
        assert [tokens_in(each) for each in files.lines()] == [3]
        anyio.run(drop_results)


def test_two_files_with_one_custom_id_share_no_answer(files):
    files.write([line("same", 2)])
    files.run()
    (first,) = files.lines()
    files.out.unlink()
    files.run()
    (again,) = files.lines()
    assert again["response"]["request_id"] != first["response"]["request_id"]

    files.write([line("same", 4)])
    assert "out.jsonl.unmatched" in files.run().err
    assert [tokens_in(each) for each in files.lines()] == [4]
    assert json.loads(files.out.with_suffix(".jsonl.unmatched").read_text()) == again


def test_an_output_that_is_not_ours_is_left_alone(files):
    files.write([line("a")])
    for target, said in [
        (files.source, "is not from `headrace batch`"),
        (files.out.parent, "must be a regular file"),
        (files.out / "below", "cannot write"),
    ]:
        ran = files.run("-o", target)
        assert (ran.status, ran.err.count("\n")) == (2, 1)
        assert said in ran.err
    assert json.loads(files.source.read_text()) == line("a")
    assert list(files.out.parent.iterdir()) == [files.source]
    files.write([""])
    assert "holds no requests" in files.run().err
