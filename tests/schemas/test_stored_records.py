"""What an earlier version stored must open whole. Add a file for a new format; never edit one that was released."""

import json
from pathlib import Path

import pytest

from headrace.schemas import events, grammar, job, results, status, tokens, work
from headrace.schemas.base import Record

KINDS = {
    name: kind
    for module in (events, grammar, job, results, status, tokens, work)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Record)
}
NEVER_STORED = {"Record", "Event", "Status", "WorkerStatus", "CachedPrefixes"}
RENAMED = {"QuarantineMarker": "Trial"}
FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_text())


def holds(read, stored):
    if isinstance(stored, dict):
        return all(name in read and holds(read[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("name", sorted(KINDS.keys() - NEVER_STORED))
def test_a_record_of_format_1_opens_whole(name):
    stored = FORMAT_1[RENAMED.get(name, name)]
    assert stored["v"] == 1
    assert holds(json.loads(KINDS[name].model_validate_json(json.dumps(stored)).encode()), stored)


def test_readers_ignore_what_they_do_not_know():
    assert events.parse_event(b'{"v": 1, "id": "a", "seq": 3, "type": "new", "x": 1}').seq == 3
    assert events.parse_event(json.dumps(FORMAT_1["Error"] | {"code": "new", "x": 1}).encode()).code == "new"
