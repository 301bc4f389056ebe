"""What the gateway asks admission about tokens, so that it needs no tokenizer of its own."""

from typing import Any, Literal

from .base import Record
from .status import CheckAnswer


class TokenQuestion(Record):
    """It has either a `request`, whose prompt is tokenized, or `tokens`, which are turned into text."""

    request: dict[str, Any] | None = None
    tokens: tuple[int, ...] = ()
    detail: Literal["count", "ids", "names", "pieces"] = "ids"


class TokenAnswer(CheckAnswer):
    """`prompt_tokens` is the count, and `prompt` the text."""

    max_model_len: int | None = None
    tokens: tuple[int, ...] | None = None
    spellings: tuple[str | tuple[int, ...], ...] | None = None
    """Each token's name in the vocabulary, or its piece of text. A piece that is not UTF-8 is given as bytes."""
