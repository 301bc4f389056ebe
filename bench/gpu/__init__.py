"""The parts of `make gpu-check`. Importing this makes the engine importable where only torch and transformers are."""

import atexit
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

_HERE = Path(__file__).resolve().parent
_SOURCES = {"headrace": _HERE.parents[1], "pydantic.py": _HERE / "plain_records.py"}

if missing := [name for name in _SOURCES if not find_spec(name.removesuffix(".py"))]:
    folder = tempfile.mkdtemp(prefix="headrace-gpu-check-")
    atexit.register(shutil.rmtree, folder)
    for name in missing:
        Path(folder, name).symlink_to(_SOURCES[name])
    sys.path.append(folder)
    # For the tensor ranks, which are processes of their own.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))

# The engine imports it, but no check gets as far as a grammar: the constrained streams are still reasoning.
if not find_spec("llguidance"):
    sys.modules["llguidance"] = MagicMock()
