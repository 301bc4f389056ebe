"""What a file says about text: its tokenizer, special tokens and chat templates.

Everything is read lazily, so a process that encodes no text never builds the tokenizer.
"""

from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ....parsers.vocabulary import Vocabulary
from ..tokenizer_table import token_ids
from .architectures import Architecture
from .faults import blaming, damaged
from .metadata import Metadata
from .tokenizer import TokenizerSettings, build_tokenizer, listed_merges, needs_original, read_settings
from .tokens import TokenList

_SPECIAL = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown", "sep": "seperator", "mask": "mask"}
_END_KEYS = ("eos", "eot", "eom")


class GgufText:
    def __init__(self, file: Path, metadata: Metadata, architecture: Architecture, size: int) -> None:
        """`size` is the number of the model's logits. Raises `Fault`."""
        self._file, self._architecture, self._size = file, architecture, size
        self._all, self._keys = metadata, metadata.under("tokenizer.ggml")
        self.has_tokens = "tokens" in self._keys
        if self.has_tokens and (count := self._keys.length("tokens")) != size:
            raise damaged(f"it lists {count} tokens, and has embeddings for {size}")
        self._ids = {name: self._token_id(name) for name in (*_SPECIAL.values(), *_END_KEYS)}

    @property
    def token_ids(self) -> dict[str, int | None]:
        """The special token ids, under the names that config.json uses."""
        return {f"{name}_token_id": self._ids[_SPECIAL[name]] for name in ("bos", "eos", "pad")}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        prefix = "tokenizer.chat_template"
        keys = [key for key in self._all.fields if key == prefix or key.startswith(f"{prefix}.")]
        with blaming(self._file):
            found = {key[len(prefix) + 1 :] or "default": self._all.text(key) for key in keys}
        return {name: source for name, source in found.items() if source}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        ids = {f"{name}_token": token for name, key in _SPECIAL.items() if (token := self._ids[key]) is not None}
        if not self.has_tokens or not ids:
            return {}
        with blaming(self._file):
            texts = list(islice(self._keys.texts("tokens"), max(ids.values()) + 1))
        return {name: texts[token] for name, token in ids.items()}

    def end_tokens(self, added: dict[str, int]) -> set[int]:
        """`added` has the added tokens' ids by their text."""
        templates = "".join(self.chat_templates.values())
        texts = [self._architecture.end_of_text, *(text for text in self._architecture.turn_ends if text in templates)]
        declared = {token for key in _END_KEYS if (token := self._ids[key]) is not None}
        return declared | {added[text] for text in texts if text in added}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        with blaming(self._file):
            prefixed, tokens = self._settings.prefix_scheme is not None, TokenList.read(self._keys)
            if not (end_tokens := self.end_tokens(tokens.added())):
                raise needs_original("it names no end-of-text token")
        return tokens.vocabulary(end_tokens, self._encode, adds_prefix_space=prefixed)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._build()

    def check_merges(self) -> None:
        """Refuse damaged merges, as building the tokenizer would, at a fraction of its cost."""
        with blaming(self._file):
            if self._settings.lists_merges:
                for _ in listed_merges(self._keys, TokenList.read(self._keys)):
                    pass

    def difference(self, tokenizer: Tokenizer) -> str | None:
        """How another tokenizer departs from the file's tokens, if it does."""
        with blaming(self._file):
            return TokenList.read(self._keys).difference(tokenizer)

    def _encode(self, text: str) -> list[int]:
        return token_ids(self._unprefixed, text)

    @cached_property
    def _unprefixed(self) -> Tokenizer:
        return self.tokenizer if self._settings.prefix_scheme is None else self._build(prefix_scheme=None)

    @cached_property
    def _settings(self) -> TokenizerSettings:
        return read_settings(self._keys, self._architecture, self._size)

    def _build(self, **changes: Any) -> Tokenizer:
        with blaming(self._file):
            settings = replace(self._settings, **changes)
            return build_tokenizer(self._keys, TokenList.read(self._keys), settings)

    def _token_id(self, name: str) -> int | None:
        key = f"{name}_token_id"
        if self._keys.fields.get(self._keys.prefix + key) in (None, -1, 2**32 - 1):  # Some files write -1 for none.
            return None
        return self._keys.integer(key, least=0, most=self._size - 1)
