"""Jump-forward: turns the text that a grammar forces into the tokens that the model would have used for it.

Each call decides one token, from only the tokens before it and the forced text. So a request that is resumed or
preempted in the middle of forced text goes on with the same tokens.
"""

from collections.abc import Sequence
from functools import lru_cache

from ....parsers.vocabulary import Vocabulary

CONTEXT_TOKENS = 3
_WINDOW_BYTES = 96  # Text further on does not change the first token.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Retokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._first_token = lru_cache(maxsize=8192)(self._tokenize)

    def next_token(self, before: Sequence[int], forced: bytes) -> int | None:
        """`before` is the last `CONTEXT_TOKENS` tokens. Returns None if the tokenizer gives no usable token."""
        context = b"".join(self._vocabulary.pieces[token] for token in before)
        return self._first_token(context.lstrip(_CONTINUATION_BYTES), forced[:_WINDOW_BYTES])

    def _tokenize(self, context: bytes, forced: bytes) -> int | None:
        # If the tokenizer merges the end of the context with the forced text, tokenize the forced text alone.
        token = self._token_at(context + forced, len(context))
        return self._token_at(forced, 0) if token is None else token

    def _token_at(self, data: bytes, offset: int) -> int | None:
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            text = data[: error.start].decode()
        at = 0
        for token in self._vocabulary.encode(text):
            if token >= len(self._vocabulary):  # The tokenizer has it and the model does not, as with image markers.
                return None
            piece = self._vocabulary.pieces[token]
            if at >= offset:
                return token if at == offset and data.startswith(piece, at) else None
            at += len(piece)
        return None
