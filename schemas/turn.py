"""How the model's turn starts, and what it may contain."""

from typing import Any, Literal

from .base import Value
from .grammar import Constraint

Start = Literal["undecided", "reasoning", "closed", "answer"]
"""`closed`: reasoning is over, but the whitespace or wrapper that leads to the answer may still come."""


class Tool(Value):
    name: str
    parameters: dict[str, Any]
    param: str
    """Where the schema stands in the request, such as `tools[0].function.parameters`."""


class Turn(Value):
    start: Start = "answer"
    trim_start: bool = False
    """Whether whitespace before a free answer is the tokenizer's or the family's, and not the model's own."""
    thinking_token_budget: int | None = None
    min_answer_tokens: int = 0
    answer: Constraint | None = None
    """What the content must satisfy."""
    tools: tuple[Tool, ...] = ()
    """The tools that may be called: none under `tool_choice: none`, one under a named choice."""
    tool_required: bool = False
    parallel_tool_calls: bool = True
