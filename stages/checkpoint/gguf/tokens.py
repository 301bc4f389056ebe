"""A file's list of tokens, and what each of them stands for."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import Tokenizer

from ....parsers.vocabulary import Vocabulary
from ..tokenizer_table import SPACE, byte_level_bytes, sentencepiece_bytes
from .faults import damaged, quoted
from .metadata import Metadata

_CONTROL = frozenset({TokenType.CONTROL, TokenType.UNKNOWN})
_ADDED = _CONTROL | {TokenType.USER_DEFINED}
_PADDING = re.compile(r"\[PAD\d+\]")


@dataclass(frozen=True)
class TokenList:
    texts: list[str]
    kinds: list[int]
    sentencepiece: bool

    @classmethod
    def read(cls, keys: Metadata) -> "TokenList":
        """`keys` are those under `tokenizer.ggml`."""
        texts, sentencepiece = list(keys.texts("tokens")), keys.text("model") in ("llama", "gemma4")
        kinds = list(keys.numbers("token_type", len(texts)))
        if unknown := set(kinds) - set(TokenType):
            raise damaged(f"a token has the unknown type {min(unknown)}")
        for token, kind in enumerate(kinds):
            # Older converters give their padding the type of an added token.
            if not texts[token] or (kind == TokenType.USER_DEFINED and _PADDING.fullmatch(texts[token])):
                kinds[token] = TokenType.UNUSED
            elif kind == TokenType.USER_DEFINED and sentencepiece:
                texts[token] = texts[token].replace(" ", SPACE)  # The converter wrote these with real spaces.
        return cls(texts, kinds, sentencepiece)

    def ids(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self.texts) if self.kinds[token] != TokenType.UNUSED}

    def added(self) -> dict[str, int]:
        return {self.texts[token]: token for token, kind in enumerate(self.kinds) if kind in _ADDED}

    def is_control(self, token: int) -> bool:
        return self.kinds[token] in _CONTROL

    def vocabulary(
        self, end_tokens: Iterable[int], encode: Callable[[str], list[int]], *, adds_prefix_space: bool
    ) -> Vocabulary:
        spell = sentencepiece_bytes if self.sentencepiece else byte_level_bytes
        kinds, unused = self.kinds, int(TokenType.UNUSED)
        pieces = [b"" if kinds[token] == unused else spell(text) for token, text in enumerate(self.texts)]
        added = self.added()
        for text, token in added.items():
            if self.is_control(token) or not self.sentencepiece:
                pieces[token] = text.encode()
        control = frozenset(filter(self.is_control, added.values()))
        return Vocabulary(tuple(pieces), added, control, frozenset(end_tokens), encode, adds_prefix_space)

    def difference(self, tokenizer: Tokenizer) -> str | None:
        """Describe the first difference between another tokenizer's tokens and the file's. None if they agree."""
        if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > len(self.texts):
            return f"it has {size} tokens, and the model {len(self.texts)}"
        for token, text in enumerate(self.texts):
            theirs = tokenizer.id_to_token(token)
            if theirs == text or self.kinds[token] == TokenType.UNUSED:
                continue
            if theirs is None or theirs.replace(SPACE, " ") != text.replace(SPACE, " "):
                shown = quoted(theirs) if theirs else "missing"
                return f"token {token} is {shown} in it, and {quoted(text)} in the model"
        return None
