"""`Refusal`, which says why a constraint cannot be served, and a JSON reader that refuses unsafe input."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

MAX_DEPTH = 150
"""Levels of JSON in a schema or tag, and of parentheses in a pattern or grammar."""
_MAX_QUOTED_CHARS = 200


class Refusal(Exception):
    """The user's message is the field's name followed by `reason`. `detail` is a library's error text, for the log."""

    def __init__(self, code: Literal["grammar_invalid", "grammar_too_complex"], reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.code = code
        self.reason = reason
        self.detail = detail
        self.param: str | None = None
        self.tool: str | None = None


def invalid(reason: str, detail: str = "") -> Refusal:
    return Refusal("grammar_invalid", reason, detail)


def too_complex(reason: str, detail: str = "") -> Refusal:
    return Refusal("grammar_too_complex", reason, detail)


def too_deep() -> Refusal:
    return too_complex(f"it nests deeper than {MAX_DEPTH} levels. Flatten it")


def quoted(text: str) -> str:
    """A name or path from the user, shortened and escaped for use in a message."""
    shown = text if len(text) <= _MAX_QUOTED_CHARS else "…" + text[-_MAX_QUOTED_CHARS:]
    return "`" + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown) + "`"


def pointer_of(steps: Iterable[str | int]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def place(pointer: str) -> str:
    return quoted(pointer) if pointer else "the top level"


def read_json(source: str, to_object: Callable[[list[tuple[str, Any]]], dict[str, Any]] | None = None) -> Any:
    try:
        value = json.loads(source, object_pairs_hook=to_object)
    except json.JSONDecodeError as error:
        raise invalid(f"it is not JSON: see line {error.lineno}, column {error.colno}") from None
    except ValueError:
        raise invalid("it holds a number with too many digits") from None
    except RecursionError:
        raise too_deep() from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
            elif isinstance(item, float) and not math.isfinite(item):
                raise invalid("it holds a number that is not finite")
            elif isinstance(item, str) and not item.isascii() and item.encode(errors="ignore").decode() != item:
                raise invalid("it holds half of a UTF-16 surrogate pair, which is not text")
        if not below:
            return value
        level = below
    raise too_deep()
