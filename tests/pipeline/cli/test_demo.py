import json
import os
import subprocess

import psutil

from support.broker import any_port
from support.client_commands import HEADRACE


def test_the_demo_shows_its_three_parts_on_a_cluster_of_its_own_and_leaves_nothing(smol, tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    elsewhere = {"HEADRACE_NATS_URL": f"nats://127.0.0.1:{any_port()}", "HEADRACE_DATA_DIR": str(kept)}
    environment = os.environ | elsewhere | {"TMPDIR": str(temporary)}
    with subprocess.Popen([*HEADRACE, "demo"], env=environment, stdout=subprocess.PIPE, text=True) as demo:
        while (line := demo.stdout.readline()) and not line.startswith("1. Free text"):
            pass
        children = psutil.Process(demo.pid).children(recursive=True)
        out = demo.stdout.read()
    assert demo.returncode == 0
    assert "not trained to reason" in out
    thought, _, answer = out.partition("[reasoning] ")[2].partition("\n{")
    assert thought.strip()
    assert json.loads("{" + answer.splitlines()[0]).keys() == {"name", "age", "city"}
    assert out.count("grammar_invalid") == 1
    assert len(children) >= 5
    assert [child for child in psutil.wait_procs(children, timeout=10)[1] if child.status() != "zombie"] == []
    assert list(kept.iterdir()) == list(temporary.glob("headrace*")) == []
