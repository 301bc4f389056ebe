"""Loads the operator's reasoning and tool formats: files, modules, and packages that declare an entry point."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from ...parsers import ReasoningFormat, ToolFormat, register
from ...parsers.formats import REASONING_FORMATS
from ...parsers.tool_formats import TOOL_FORMATS
from ...schemas.errors import SetupError

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "headrace.reasoning_parsers"
TOOL_ENTRY_POINT_GROUP = "headrace.tool_parsers"


def load_plugins(plugins: Iterable[str]) -> None:
    """Loading a plugin twice is harmless."""
    for group in (ENTRY_POINT_GROUP, TOOL_ENTRY_POINT_GROUP):
        for entry in importlib.metadata.entry_points(group=group):
            _attempt(entry.value, partial(_load_entry_point, entry))
    for plugin in plugins:
        is_file = plugin.endswith(".py") or "/" in plugin
        _attempt(plugin, partial(_load_file if is_file else importlib.import_module, plugin))


def _attempt(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except (Exception, SystemExit) as error:
        log.debug("the plugin failed", exc_info=True)
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        known = f"{', '.join(sorted(REASONING_FORMATS))}; and for tools {', '.join(sorted(TOOL_FORMATS))}"
        raise SetupError(f"the plugin {name} failed to load ({cause}); the known parsers are {known}") from error


def _load_entry_point(entry: importlib.metadata.EntryPoint) -> None:
    """An entry point names a module that registers on import, a format, or a function that registers."""
    loaded = entry.load()
    if isinstance(loaded, ReasoningFormat | ToolFormat):
        register(loaded)
    elif callable(loaded):
        loaded()


def _load_file(file: str) -> None:
    path = Path(file).expanduser().resolve(strict=True)
    # The module is named after its path, so that a plugin called json.py shadows nothing and two called p.py both load.
    name = f"headrace_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
