"""The fingerprint of an output format, by which stages notice that they would read a turn differently.

Jobs and the deployment's record store it, so its value for a given format must never change: the stored data would be
refused. The text that is hashed is therefore fixed here, and does not follow the names or the fields of the classes.
"""

import hashlib
from dataclasses import fields
from typing import Any

from .formats import ReasoningFormat
from .tool_formats import KeyValueSyntax, LiteralSyntax, ToolFormat

# The label and the fields that are always hashed, as in release 1. Never add to these.
_HASHED = {
    ReasoningFormat: (
        "ReasoningFormat",
        "name open close closing answer_open answer_close turn_close reopens pause header_end max_header_tokens "
        "match_spelled",
    ),
    ToolFormat: (
        "ToolFormat",
        "name opener before_name after_name after_call repeats_opener parallel closer key_values loose_newline "
        "implicit in_header past_call_id listed_in_system reasoning",
    ),
    KeyValueSyntax: ("KeyValueSyntax", "style before_key after_key before_value after_value padding escapes_keys"),
    LiteralSyntax: ("LiteralSyntax", "style brackets assign quotes"),
}
# Only admission reads these fields, to write the prompt, so they cannot change how a turn is read.
_NOT_HASHED = {"result"}


def format_fingerprint(vocabulary_fingerprint: str, reasoning: ReasoningFormat | None, tools: ToolFormat | None) -> str:
    text = f"({vocabulary_fingerprint!r}, {_describe(reasoning)}, {_describe(tools)})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _describe(value: Any) -> str:
    """A field that was added after release 1 is hashed only in the formats that change it from its default."""
    if type(value) not in _HASHED:
        return repr(value)
    label, always = _HASHED[type(value)]
    changed = sorted(field.name for field in fields(value) if getattr(value, field.name) != field.default)
    names = dict.fromkeys([*always.split(), *(name for name in changed if name not in _NOT_HASHED)])
    return f"{label}({', '.join(f'{name}={_describe(getattr(value, name))}' for name in names)})"
