import sys

import pytest

from headrace.parsers.formats import REASONING_FORMATS
from headrace.parsers.tool_formats import TOOL_FORMATS
from headrace.pipeline.config.plugins import ENTRY_POINT_GROUP, TOOL_ENTRY_POINT_GROUP, load_plugins
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from headrace.schemas.errors import SetupError

FORMAT = """
from headrace.parsers import ReasoningFormat, register
mine = ReasoningFormat(name={!r}, open='<p>', close='</p>')
"""
PLUGIN = FORMAT + "register(mine)\n"
TOOL_FORMAT = """
from headrace.parsers import ToolFormat, register
mine = ToolFormat(name={!r}, opener='<run>', before_name='', after_name=(' ',), repeats_opener=True)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    formats, tool_formats = dict(REASONING_FORMATS), dict(TOOL_FORMATS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    REASONING_FORMATS.clear()
    REASONING_FORMATS.update(formats)
    TOOL_FORMATS.clear()
    TOOL_FORMATS.update(tool_formats)


def test_files_of_one_name_and_modules_load_once_and_before_the_name_is_resolved(folder):
    (folder / "other").mkdir()
    (folder / "p.py").write_text(PLUGIN.format("one") + "open('runs', 'a').write('x')")
    (folder / "other" / "p.py").write_text(PLUGIN.format("two"))
    (folder / "a_module_plugin.py").write_text(PLUGIN.format("three"))
    plugins = ("p.py", "./p.py", "other/p.py", "a_module_plugin")
    for name in ("one", "two", "three"):
        start_up(Settings(reasoning_parser_plugin=plugins, reasoning_parser=name))
    assert (folder / "runs").read_text() == "x"
    assert "p" not in sys.modules


def test_an_installed_package_registers_through_its_entry_point(folder):
    (folder / "a_packaged_plugin.py").write_text(FORMAT.format("packaged"))
    info = folder / "packaged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: packaged\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\npackaged = a_packaged_plugin:mine\n")
    load_plugins([])
    load_plugins([])
    assert REASONING_FORMATS["packaged"].close == "</p>"


def test_a_tool_format_loads_from_its_flag_or_its_entry_point(folder):
    (folder / "p.py").write_text(TOOL_FORMAT.format("filed") + "register(mine)")
    with pytest.raises(SetupError, match="'filed' is unknown"):
        start_up(Settings(tool_call_parser="filed"))
    start_up(Settings(tool_parser_plugin=("p.py",), tool_call_parser="filed"))
    (folder / "a_packaged_tool_plugin.py").write_text(TOOL_FORMAT.format("packaged"))
    info = folder / "packaged-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: packaged\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{TOOL_ENTRY_POINT_GROUP}]\npackaged = a_packaged_tool_plugin:mine\n")
    start_up(Settings(tool_call_parser="packaged"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def", "SyntaxError"),
        ("raise SystemExit", "SystemExit"),
        (PLUGIN.format("qwen3"), "ValueError"),
        (TOOL_FORMAT.format("hermes") + "register(mine)", "ValueError"),
    ],
)
def test_a_plugin_that_fails_stops_start_up_with_the_cause_and_the_known_names(folder, source, cause):
    (folder / "p.py").write_text(source)
    with pytest.raises(SetupError, match=rf"p\.py failed to load \({cause}.*deepseek_r1"):
        load_plugins(["p.py"])
