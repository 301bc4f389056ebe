"""Tokens and markers as strings of symbols, so that one matcher serves special tokens and plain text.

A symbol is a character. Those below 256 are bytes; each of the others stands for one whole token.
"""

import re
from collections.abc import Collection, Iterable

from .vocabulary import Vocabulary

END = "\uffff"
"""The symbol of every token that ends the turn."""
_NOTHING = "\ufffe"
_FIRST_TOKEN = 0x10000


def as_symbols(text: str) -> str:
    return text.encode().decode("latin-1")


def as_bytes(symbols: str) -> bytes:
    return symbols.encode("latin-1")


class Alphabet:
    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str]) -> None:
        """Control tokens, and the added tokens that stand in `markers`, get symbols of their own."""
        markers = list(markers)
        self.vocabulary = vocabulary
        named = {
            token for text, token in vocabulary.added.items() if text.strip() and any(text in each for each in markers)
        }
        self.end_tokens = vocabulary.end_tokens - named
        self.whole = {token: chr(_FIRST_TOKEN + token) for token in named | vocabulary.control}
        self.whole |= dict.fromkeys(self.end_tokens, END)
        self._by_text = {text: self.whole[token] for text, token in vocabulary.added.items() if token in named}
        self._named = re.compile("|".join(map(re.escape, sorted(self._by_text, key=len, reverse=True))) or "(?!)")
        self._spelled = {
            ord(symbol): vocabulary.pieces[token].decode("latin-1") for token, symbol in self.whole.items()
        }
        self._spelled |= {ord(END): "", ord(_NOTHING): ""}
        self._visible = self._spelled | {_FIRST_TOKEN + token: "" for token in vocabulary.control}
        self._control_texts = tuple(
            as_symbols(text) for text, token in vocabulary.added.items() if token in vocabulary.control
        )

    def of_token(self, token: int) -> str:
        """A token's symbols. Never empty, so that held-back text cannot span more tokens than it has symbols."""
        return self.whole.get(token) or self.vocabulary.pieces[token].decode("latin-1") or _NOTHING

    def of_marker(self, marker: str) -> str:
        symbols, done = "", 0
        for match in self._named.finditer(marker):
            symbols += as_symbols(marker[done : match.start()]) + self._by_text[match[0]]
            done = match.end()
        return symbols + as_symbols(marker[done:])

    def spelled(self, symbols: str) -> str:
        """Replace each whole-token symbol by the bytes of its token."""
        return symbols if symbols.isascii() else symbols.translate(self._spelled)

    def visible(self, symbols: str) -> str:
        """Like `spelled`, but drop the control tokens."""
        return symbols if symbols.isascii() else symbols.translate(self._visible)

    def starts_with_control(self, symbols: str) -> bool:
        return bool(symbols) and ord(symbols[0]) - _FIRST_TOKEN in self.vocabulary.control

    def spells_control(self, spelled: str) -> bool:
        """Whether these bytes begin with the text of a control token."""
        return bool(spelled) and spelled.startswith(self._control_texts)

    def tokens_near(self, markers: Collection[str], blanks: str) -> list[tuple[int, str]]:
        """The tokens, with their symbols, that can complete a marker, or contain a piece of one after some `blanks`.

        This scans the whole vocabulary, so keep the result.
        """
        if not markers:
            return []
        tails = tuple({marker[start:] for marker in markers for start in range(len(marker))})
        pieces = {tail[:end] for tail in tails for end in range(len(tail) + 1)}
        initials = {tail[0] for tail in tails}
        has_marker = re.compile("|".join(map(re.escape, markers))).search
        return [
            (token, symbols)
            for token, symbols in enumerate(map(self.of_token, range(len(self.vocabulary))))
            if symbols.lstrip(blanks) in pieces
            or (symbols[0] in initials and (symbols in pieces or symbols.startswith(tails)))
            or has_marker(symbols)
        ]

    def tokens_with(self, wanted: Iterable[str]) -> frozenset[int]:
        """The tokens that contain any of these symbols. This scans the whole vocabulary, so keep the result."""
        wanted = set(wanted)
        found = {token for token, symbol in self.whole.items() if symbol in wanted}
        if plain := as_bytes("".join(symbol for symbol in wanted if ord(symbol) < 256)):
            search = re.compile(b"[%s]" % re.escape(plain)).search
            pieces = enumerate(self.vocabulary.pieces)
            found.update(token for token, piece in pieces if search(piece) and token not in self.whole)
        return frozenset(found)
