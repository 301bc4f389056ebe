from .formats import ReasoningFormat
from .registry import register
from .tool_formats import ToolFormat

__all__ = ["ReasoningFormat", "ToolFormat", "register"]
