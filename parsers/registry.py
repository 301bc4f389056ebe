"""Adds a plugin's formats to the built-in ones."""

from typing import Any

from .formats import REASONING_FORMATS, ReasoningFormat
from .tool_formats import TOOL_FORMATS, ToolFormat


def register(format: ReasoningFormat | ToolFormat) -> None:
    """Make a format known under its name. Registering an equal one again changes nothing."""
    if not isinstance(format, ReasoningFormat | ToolFormat):
        raise TypeError("register takes a ReasoningFormat or a ToolFormat")
    kind = "tool" if isinstance(format, ToolFormat) else "reasoning"
    if isinstance(format, ToolFormat) and format.reasoning not in (None, *REASONING_FORMATS):
        raise ValueError(f"{format.name} needs the reasoning format {format.reasoning}: register that first")
    known: dict[str, Any] = TOOL_FORMATS if kind == "tool" else REASONING_FORMATS
    if format.name in ("auto", "none") or known.setdefault(format.name, format) != format:
        raise ValueError(f"the name {format.name} already means another {kind} format")
