"""Writes the folder release_1/ by running release 1's own code against a real broker.

    python tests/upgrade/record_release_1.py [write_surface] [write_data] [check_reading]

It runs the named programs of on_release_1/, or all three. It needs the git history; the tests do not.

Only this folder's modules are today's: `headrace` and `support` are release 1's. Run it again only to record more,
never to make a failing test pass.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "bd76328"
HERE = Path(__file__).resolve().parent


def unpack_release_1(folder):
    """Returns the entries of PYTHONPATH that give release 1's `headrace` and `support`."""
    release = Path(folder, "headrace")
    release.mkdir()
    archive = subprocess.run(["git", "archive", COMMIT], cwd=HERE.parents[1], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    return [folder, release / "tests"]


def run_on_release_1(module):
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join(map(str, [*unpack_release_1(scratch), HERE.parent]))
        command = [sys.executable, "-P", "-m", f"upgrade.on_release_1.{module}"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    for module in sys.argv[1:] or ["write_surface", "write_data", "check_reading"]:
        run_on_release_1(module)
