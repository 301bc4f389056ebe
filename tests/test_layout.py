"""The import rules, and that the wheel will hold every package."""

import ast
import tomllib

from support import ROOT

LAYERS = ["schemas", "parsers", "stages", "pipeline"]
SOURCES = [path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def imports_of(path):
    """Each import's top-level name, and whether it is one of our layers."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split(".")[0], False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(path.parts[: -node.level]) if node.level else []
            yield (base + (node.module or "").split("."))[0], bool(node.level)


def test_a_layer_imports_only_those_below_it():
    upward = [
        (str(path), name)
        for path in SOURCES
        for name, is_ours in imports_of(path)
        if name == "headrace" or (is_ours and name not in LAYERS[: LAYERS.index(path.parts[0]) + 1])
    ]
    assert upward == []


def users_of(library):
    return {path.parts[:2] for path in SOURCES if (library, False) in imports_of(path)}


def test_only_the_broker_package_knows_nats():
    assert users_of("nats") == {("pipeline", "broker")}


def test_only_decode_imports_torch():
    assert users_of("torch") == {("stages", "decode")}


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"headrace", *(".".join(("headrace", *path.parent.parts)) for path in SOURCES)}
