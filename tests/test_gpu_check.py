"""`make gpu-check`, rehearsed on the CPU."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import ROOT
from support.architectures import ARCHITECTURES

pytest.importorskip("triton", reason="Triton is not installed on this platform")

ABSENT = ("headrace", "__editable__", "pydantic", "llguidance", "xgrammar", "nats")


def test_the_graph_and_triton_check_runs_where_neither_we_nor_our_other_libraries_are_installed(tmp_path):
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(ABSENT):
            (tmp_path / package.name).symlink_to(package)
    checks = ["logits", "families", "one", "busy", "many"]
    command = [sys.executable, "-S", ROOT / "bench" / "gpu_check.py", "--rehearse", *checks]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    verdicts = [line.split("|")[-2].strip() for line in ran.stdout.splitlines() if line.startswith("| ")]
    assert verdicts == ["Verdict", *["met"] * (3 + len(ARCHITECTURES) + 3), *["not judged"] * 4]
