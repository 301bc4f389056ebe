"""`up`, `stage` and `init` as installed commands: plugins, restarts, Ctrl-C, and one clear line for each mistake."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from headrace.pipeline.cli.serving import STAGES
from headrace.pipeline.supervisor.nats_server import find_server
from headrace.schemas.errors import SetupError
from support.broker import accepts, any_port, wait_until
from support.installed import descendants, run, running, started, survivors, wait_ready
from support.wire import wire_to

PLUGIN = """
from headrace.parsers import ReasoningFormat, register

register(ReasoningFormat(name="mine", open="<plan>", close="</plan>"))
"""
TOOL_PLUGIN = """
from headrace.parsers import ToolFormat, register

register(ToolFormat(name="run", opener="<run>", before_name="", after_name=(" ",), repeats_opener=True))
"""
WITH_PLUGIN = ["--reasoning-parser-plugin", "p.py", "--reasoning-parser", "mine"]
WITH_PLUGIN += ["--tool-parser-plugin", "t.py", "--tool-call-parser", "run"]
PLANNED = {"prompt": "<plan>", "thinking_token_budget": 3, "structured_outputs": {"choice": ["yes"]}, "seed": 1}
# As the hub's client does, it downloads on a pool of threads, for which Python waits at exit.
ENDLESS_DOWNLOAD = """
import concurrent.futures, pathlib, threading, huggingface_hub

def download(*_, **__):
    future = concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait)
    pathlib.Path("downloading").touch()
    future.result()

huggingface_hub.snapshot_download = huggingface_hub.hf_hub_download = download
"""
FREE_PORTS = ["--nats-port", 0, "--port", 0]


@pytest.fixture
def here(tmp_path):
    (tmp_path / "p.py").write_text(PLUGIN)
    (tmp_path / "t.py").write_text(TOOL_PLUGIN)
    return tmp_path


def address(process):
    return SimpleNamespace(url=re.search(r"nats://\S+", process.ready)[0], prefix="llm")


def assert_planned(answer):
    assert (answer.types[-3:], answer.text()) == (["reasoning_end", "content", "done"], "yes")


async def test_up_restarts_a_dead_stage_leaves_nothing_behind_and_finishes_pending_work_next_time(tiny_model, here):
    command = ["up", "--model", tiny_model, "--data-dir", "data", *FREE_PORTS, *WITH_PLUGIN]
    with running(*command, cwd=here) as up:
        assert up.stdout.readline() == f"console: {up.ready.split()[-1]}/\n"
        async with wire_to(address(up)) as wire:
            pids = {worker["stage"]: worker["pid"] for worker in (await wire.control("status"))["workers"]}
            assert sorted(pids) == sorted(STAGES)
            assert len(set(pids.values())) == len(STAGES)
            os.kill(pids["admission"], signal.SIGKILL)
            assert_planned(await wire.ask(PLANNED))
            assert "in use" in run(*command, cwd=here).stderr

            os.kill(pids["decode"], signal.SIGSTOP)
            await wire.seen(await wire.submit(PLANNED, "pending"), "accepted")
            os.kill(pids["decode"], signal.SIGKILL)
            family = descendants(up)
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait(60) == 0
        wait_until(lambda: not survivors(family), "every process to go", seconds=5)

    with running(*command, cwd=here) as up:
        async with wire_to(address(up)) as wire:
            assert_planned(await wire.answer("pending"))
        if sys.platform == "linux":
            family = descendants(up)
            up.kill()
            wait_until(lambda: not survivors(family), "every process to follow the supervisor")


async def test_init_and_every_headless_stage_load_a_plugin(broker_url, tiny_model, here):
    cluster = SimpleNamespace(url=broker_url, prefix=f"t{secrets.token_hex(4)}")
    common = ["--nats-url", broker_url, "--prefix", cluster.prefix, "--model", tiny_model, "--port", 0]
    assert run("init", *common, *WITH_PLUGIN, cwd=here).returncode == 0
    with ExitStack() as stack:
        for process in [stack.enter_context(started("stage", s, *common, *WITH_PLUGIN, cwd=here)) for s in STAGES]:
            wait_ready(process)
        async with wire_to(cluster) as wire:
            assert_planned(await wire.ask(PLANNED))

    refused = run("stage", "detokenize", *common, "--reasoning-parser", "deepseek_r1")
    assert refused.returncode != 0
    assert "--reasoning-parser is deepseek_r1 here but mine in" in refused.stderr
    (here / "p.py").write_text(PLUGIN.replace("</plan>", "</done>"))
    assert "definition of the reasoning" in run("stage", "detokenize", *common, *WITH_PLUGIN, cwd=here).stderr


def test_ctrl_c_does_not_wait_for_a_download(here):
    (here / "p.py").write_text(PLUGIN + ENDLESS_DOWNLOAD)
    with started("up", "--model", "not/cached", *FREE_PORTS, *WITH_PLUGIN, cwd=here) as up:
        wait_until((here / "downloading").exists, "the download to begin")
        (broker,) = descendants(up)
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait(30) == 0
    assert not survivors([broker])


def test_ctrl_c_stops_a_stage_that_waits_for_its_broker(tiny_model):
    port = any_port()
    flags = ["--nats-url", f"nats://127.0.0.1:{any_port()}", "--nats-wait", "1h", "--metrics-port", port]
    with started("stage", "detokenize", "--model", tiny_model, *flags) as stage:
        wait_until(lambda: accepts(port), "the stage to start")
        os.killpg(stage.pid, signal.SIGINT)
        assert stage.wait(30) == 0


def refusal(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 2
    assert done.stdout == ""
    (line,) = [line for line in done.stderr.splitlines() if " info " not in line]
    return line


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["up", "--modle", "x"], "--model"),
        (["up", "--max-num-seqs", "many"], "--max-num-seqs"),
        (["up", "--prefix", "a.b"], "--prefix"),
        (["up", "--events-retention", "1h", "--max-timeout", "2h"], "--max-timeout"),
        (["up", "--reasoning-parser", "mine"], "deepseek_r1"),
        (["stage", "compile", "--reasoning-parser-plugin", "absent.py"], "absent.py"),
        (["up", "--host", "a..b"], "choose another --host"),
        (["stage", "sideways"], "detokenize"),
        (["up", "--model", "./no/such/folder", *FREE_PORTS], "./no/such/folder"),
    ],
)
def test_a_mistake_gets_one_clear_line(arguments, said):
    assert said in refusal(*arguments)


@pytest.mark.parametrize("flag", ["--port", "--nats-port"])
def test_a_busy_port_is_named(tiny_model, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        line = refusal("up", "--model", tiny_model, *FREE_PORTS, flag, busy.getsockname()[1])
    assert line.endswith(f"choose another {flag}")


def test_a_stage_without_a_broker_says_so(tiny_model):
    url = f"nats://127.0.0.1:{any_port()}"
    assert url in refusal("stage", "detokenize", "--model", tiny_model, "--nats-url", url, "--nats-wait", "0.2s")


def test_an_architecture_that_cannot_be_served_stops_up_by_name(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"model_type": "mamba", "architectures": ["MambaForCausalLM"]})
    )
    assert "mamba" in refusal("up", "--model", model, *FREE_PORTS).lower()


def test_a_missing_nats_server_is_explained(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(SetupError, match="nats-server was not found; install it"):
        find_server()
