"""How the model's turn starts, and what it may contain."""

from typing import Any, Literal

from .base import Value
from .grammar import Constraint


class Tool(Value):
    name: str
    parameters: dict[str, Any]
    param: str
    """Where the schema stands in the request, such as `tools[0].function.parameters`."""


class Turn(Value):
    start: Literal["reasoning", "answer", "undecided"] = "answer"
    thinking_token_budget: int | None = None
    min_answer_tokens: int = 0
    answer: Constraint | None = None
    """What the content must satisfy."""
    tools: tuple[Tool, ...] = ()
    """The tools that may be called: none under `tool_choice: none`, one under a named choice."""
    tool_required: bool = False
    parallel_tool_calls: bool = True
