"""What each token id means, as bytes. Every stage reads text through this one table."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Vocabulary:
    pieces: tuple[bytes, ...] = field(repr=False)
    """One entry for each of the model's logits. An id that only pads the logits has an empty entry."""
    added: Mapping[str, int] = field(repr=False)
    """Tokens that stand for a whole marker, such as `<think>` or `<|im_end|>`, by their text."""
    control: frozenset[int] = field(repr=False)
    """The added tokens that the tokenizer calls special: never part of an answer's text."""
    end_tokens: frozenset[int]
    """The tokens that end a turn, for the grammar and the engine alike."""
    encode: Callable[[str], list[int]] = field(repr=False)
    """Tokenizes text in the middle of a sequence: the pieces of the result spell exactly that text."""
    adds_prefix_space: bool = False
    """Whether the tokenizer writes a space before a text's first word, as SentencePiece does."""

    def __len__(self) -> int:
        return len(self.pieces)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((sorted(self.control), sorted(self.end_tokens))).encode())
        digest.update(b"".join(len(piece).to_bytes(4) + piece for piece in self.pieces))
        return digest.hexdigest()[:16]
