"""Keeps users' text from turning into control tokens.

Where the text spells a control token, `BREAK` is inserted after its first character. `BREAK` survives the chat
template. The prompt is then split at each `BREAK` and tokenized in pieces, so the control token never forms.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any

from ...parsers.vocabulary import Vocabulary

BREAK = secrets.token_hex(12)
"""Plain letters and digits, which no template filter rewrites and no user can guess."""


class Escaper:
    def __init__(self, vocabulary: Vocabulary, *, spared: Collection[str] = ()) -> None:
        """Tokens that occur in one of the `spared` markers are not escaped."""
        # Some tokenizers do not flag their role tokens as special, but all write them with bars.
        texts = sorted(
            text
            for text, token in vocabulary.added.items()
            if (token in vocabulary.control or token in vocabulary.end_tokens or re.search("[|｜]", text))
            and len(text) > 1
            and not any(text in marker for marker in spared)
        )
        starts = (
            f"{re.escape(first)}(?={_any_of([text[1:] for text in group])})"
            for first, group in groupby(texts, key=lambda text: text[0])
        )
        self._start = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._start.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(name): self.escape(item) for name, item in value.items()}
        return value


def _any_of(texts: list[str]) -> str:
    """A regex for these sorted texts. It is shaped as a trie, so a thousand reserved tokens do not slow it down."""
    if not texts[0]:
        return ""
    if len(texts) == 1:
        return re.escape(texts[0])
    groups = groupby(texts, key=lambda text: text[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups)})"
