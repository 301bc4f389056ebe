"""Splits a model's tokens into reasoning, answer and tool calls. No I/O and no torch. A plugin needs only `__all__`.

The end of reasoning is detected in `machine.py`, from the markers in `formats.py`. `reader.py` adds stop strings and
tool calls on top, and is what decode and detokenize call.
"""

from .formats import ReasoningFormat, register

__all__ = ["ReasoningFormat", "register"]
