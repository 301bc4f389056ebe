"""Every Python name, command, flag, variable, metric and format of release 1 is still there. More may be."""

import json
from pathlib import Path

import pytest

from headrace.pipeline.config import settings
from headrace.pipeline.observability import metrics
from upgrade import surface

RELEASE_1 = json.loads((Path(__file__).with_name("release_1") / "surface.json").read_text())


def takes_every_call_of(old, new):
    """Both are lists from `surface.parameters`."""

    def positional(parameters):
        first_star = next((at for at, name in enumerate(parameters) if name.startswith("*")), len(parameters))
        return [name.rstrip("=") for name in parameters[:first_star]]

    kept = all(name in new or f"{name}=" in new for name in old if name != "*")
    needs_no_more = all(name in old for name in new if not name.startswith("*") and not name.endswith("="))
    return kept and needs_no_more and positional(new)[: len(positional(old))] == positional(old)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b= * c=", True),
        ("a= b= c= d=", True),
        ("x b= * c=", False),
        ("a b * c=", False),
        ("a * b= c=", False),
        ("a d= b= * c=", False),
        ("a b= * c= d", False),
    ],
)
def test_the_comparison_of_signatures(new, compatible):
    assert takes_every_call_of(["a", "b=", "*", "c="], new.split()) is compatible


def test_every_name_imports_from_its_path_and_takes_the_same_calls():
    today = {path: surface.parameters(path) for path in RELEASE_1["python"]}
    called = {path: (old, today[path]) for path, old in RELEASE_1["python"].items() if old is not None}
    assert {path: pair for path, pair in called.items() if not takes_every_call_of(*pair)} == {}


def test_every_command_keeps_its_flags():
    today = surface.commands()
    missing = {command: set(words) - set(today[command]) for command, words in RELEASE_1["commands"].items()}
    assert {command: words for command, words in missing.items() if words} == {}


@pytest.mark.parametrize(
    ("section", "describe"),
    [
        ("variables", lambda: surface.variables(settings)),
        ("metrics", lambda: surface.metrics(metrics)),
        # Another fingerprint would make today's stages refuse release 1's deployment record and jobs.
        ("format_fingerprints", surface.format_fingerprints),
    ],
)
def test_every_entry_is_unchanged(section, describe):
    today = describe()
    assert {name: today.get(name) for name in RELEASE_1[section]} == RELEASE_1[section]
