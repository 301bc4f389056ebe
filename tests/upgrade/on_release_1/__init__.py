"""Programs that `record_release_1.py` runs on release 1's code."""

import json
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "release_1"
MODEL_NAME = "tiny"


def write_json(name, sections):
    """With one entry of each section a line, so that the file can be read and compared."""

    def spread(value):
        if isinstance(value, dict):
            return (
                "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items()) + "\n }"
            )
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in value) + "\n ]"
        return json.dumps(value)

    lines = ",\n".join(f" {json.dumps(key)}: {spread(value)}" for key, value in sections.items())
    (FOLDER / name).write_text("{\n" + lines + "\n}\n")
