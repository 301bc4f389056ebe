"""The import rules and the folders' sizes, checked by reading the source, and that the wheel holds every package."""

import ast
import tomllib
from dataclasses import dataclass
from functools import cache

import pytest

from support import ROOT

LAYERS = ["schemas", "parsers", "stages", "pipeline"]
SOURCES = [path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]
MODEL_PACKAGES = "torch transformers tokenizers xgrammar llguidance numpy huggingface_hub safetensors gguf jinja2"
IO_PACKAGES = "nats asyncio anyio starlette uvicorn socket http urllib subprocess os pathlib logging"


@dataclass(frozen=True)
class Rule:
    """No module under `modules` imports anything under `banned`, unless the module is under `exempt`.

    Each is a list of dotted names. Our own modules are named from the repository's root, as in `stages.decode`.
    """

    modules: str
    banned: str
    reason: str
    exempt: str = ""
    indirect: bool = False
    """Also ban whatever loading the module would load."""


RULES = [
    Rule("schemas", "parsers stages pipeline", "Every process and client reads the wire formats, so they stand alone."),
    Rule("parsers", "stages pipeline torch", "Plugin authors and two stages use the parsers, with no model loaded."),
    Rule("stages", "pipeline", "A stage's logic runs, and is tested, without a broker."),
    Rule(" ".join(LAYERS), "nats", "One package handles reconnects and nats-py's quirks.", exempt="pipeline.broker"),
    Rule(" ".join(LAYERS), "torch", "Importing torch costs a process seconds and memory.", exempt="stages.decode"),
    Rule(" ".join(LAYERS), "headrace", "Imports are relative, so that these rules see which module is meant."),
    Rule("stages.decode", "stages.compile stages.detokenize", "Stages are separate; shared code is in stages.grammar."),
    Rule("stages.compile", "stages.decode stages.detokenize", "Stages are separate; shared code is in stages.grammar."),
    Rule("stages.detokenize", "stages.decode stages.compile", "Stages are separate; shared code is in stages.grammar."),
    Rule("pipeline.api", IO_PACKAGES, "A wire format does no I/O, so the gateway and batches share it.", indirect=True),
    Rule("pipeline.batch", "pipeline.gateway starlette", "Batch files need only the base install.", indirect=True),
    Rule(
        "pipeline.client pipeline.batch pipeline.cli",
        "starlette uvicorn prometheus_client",
        "The client commands run without the `http` extra.",
        indirect=True,
    ),
    Rule(
        "pipeline.gateway pipeline.client pipeline.batch pipeline.cli pipeline.workers.runner",
        f"stages {MODEL_PACKAGES}",
        "Clients, the gateway and the code that starts it run without the `server` extra.",
        indirect=True,
    ),
]


def is_under(name, prefixes):
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes.split())


@cache
def imports_of(file, source, *, on_load):
    """The dotted names that a file imports. With `on_load`, not those in functions or under TYPE_CHECKING."""
    package, names, nodes = file.split("/")[:-1], set(), [ast.parse(source)]
    while nodes:
        match node := nodes.pop():
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                base = package[: len(package) - node.level + 1] if node.level else []
                names |= {".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names}
            case ast.FunctionDef() | ast.AsyncFunctionDef() if on_load:
                pass
            case ast.If(test=ast.Name(id="TYPE_CHECKING")) if on_load:
                nodes += node.orelse
            case _:
                nodes += ast.iter_child_nodes(node)
    return names


def files_loaded_by(name, sources):
    """Importing `a.b.c` runs each package on the way, and then the module."""
    parts = name.split(".")
    stems = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py") if file in sources]


def violations(rule, sources):
    """Each as `file imports name`."""
    names = {file: file.removesuffix(".py").replace("/", ".") for file in sources}
    ruled = [file for file, name in names.items() if is_under(name, rule.modules) and not is_under(name, rule.exempt)]
    found = {(file, name) for file in ruled for name in imports_of(file, sources[file], on_load=False)}
    waiting, seen = list(ruled) if rule.indirect else [], set(ruled)
    while waiting:
        file = waiting.pop()
        for name in imports_of(file, sources[file], on_load=True):
            found.add((file, name))
            waiting += (new := set(files_loaded_by(name, sources)) - seen)
            seen |= new
    return sorted(f"{file} imports {name}" for file, name in found if is_under(name, rule.banned))


@pytest.fixture(scope="module")
def sources():
    return {path.as_posix(): (ROOT / path).read_text() for path in SOURCES}


each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: f"{rule.modules[:24]} / {rule.banned[:24]}")


@each_rule
def test_the_source_keeps_the_rule(rule, sources):
    assert violations(rule, sources) == [], rule.reason


@each_rule
def test_the_rule_fails_for_each_import_that_it_bans(rule, sources):
    for module in rule.modules.split():
        file = files_loaded_by(module, sources)[-1]
        assert file.removesuffix(".py").removesuffix("/__init__") == module.replace(".", "/"), f"{module} has moved"
        for banned in rule.banned.split():
            ours = is_under(banned, " ".join(LAYERS))
            assert not ours or (ROOT / banned.replace(".", "/")).is_dir(), f"{banned} has moved"
            dots = "." * (file.count("/") + 1) if ours else ""
            planted = {file: f"def f():\n    from {dots}{banned} import x"}
            assert violations(rule, planted) == [f"{file} imports {banned}.x"]


@pytest.mark.parametrize(
    ("helper", "found"),
    [
        ("import torch.nn", ["pipeline/helper.py imports torch.nn"]),
        ("def f():\n    import torch", []),
        ("if TYPE_CHECKING:\n    import torch", []),
    ],
)
def test_an_indirect_rule_follows_what_is_imported_on_loading(helper, found):
    planted = {"pipeline/client/a.py": "from .. import helper", "pipeline/helper.py": helper}
    assert violations(Rule("pipeline.client", "torch", "", indirect=True), planted) == found
    assert violations(Rule("pipeline.client", "torch", ""), planted) == []


def loose_modules(folder):
    return sorted(path.name for path in folder.glob("*.py") if path.name != "__init__.py")


@pytest.mark.parametrize(("folder", "limit"), [("pipeline", 4), ("stages/decode", 8)])
def test_few_modules_lie_outside_a_subfolder(folder, limit):
    assert 0 < len(loose_modules(ROOT / folder)) <= limit, "The folders show the architecture: put it in one of them."


def test_loose_modules_are_counted_without_the_subfolders(tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("__init__.py", "a.py", "b.py", "inner/c.py"):
        (tmp_path / name).touch()
    assert loose_modules(tmp_path) == ["a.py", "b.py"]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {"headrace", *(".".join(("headrace", *path.parent.parts)) for path in SOURCES)}
