"""xgrammar and llguidance behind the one `Matcher` face, with the same rules for end and control tokens."""

from collections.abc import Callable, Iterable
from typing import Any

import llguidance
import numpy as np

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Grammar
from .matcher import Bitmask, Matcher

# Both libraries build their tables as they go, so a built grammar's size is an estimate.
_BASE_BYTES = 2**20
_BYTES_PER_CHAR = 100
_XGRAMMAR_CACHE_BYTES = 64 * 2**20
# Above the defaults, which large real schemas pass; a step that spends all of it takes about a tenth of a second.
_LLGUIDANCE_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_500_000,
    step_max_items=500_000,
    verbose_errors=False,
)


class BackendError(Exception):
    """A library gave up on a grammar. The text is the library's, for the log alone."""


def bitmask_of(tokens: Iterable[int], size: int) -> Bitmask:
    bits = np.zeros(-(-size // 32) * 32, dtype=np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class _Tokens:
    """Which tokens can be text, and which end it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = len(vocabulary)
        barred = vocabulary.control | vocabulary.end_tokens
        self._text = bitmask_of(
            (token for token, piece in enumerate(vocabulary.pieces) if piece and token not in barred), self._size
        )
        self.ends = bitmask_of(vocabulary.end_tokens, self._size)

    def text(self, grammar: Grammar) -> Bitmask:
        return self._text | (bitmask_of(grammar.control_tokens, self._size) & ~self.ends)


def _has(mask: Bitmask, token: int) -> bool:
    return 0 <= token < len(mask) * 32 and bool(int(mask[token >> 5]) >> (token & 31) & 1)


class Xgrammar:
    def __init__(self, vocabulary: Vocabulary) -> None:
        import xgrammar  # It loads torch, which a compile child has to head off first.

        self._library = xgrammar
        self._tokens = _Tokens(vocabulary)
        info = xgrammar.TokenizerInfo(
            list(vocabulary.pieces), vocab_size=len(vocabulary), stop_token_ids=sorted(vocabulary.end_tokens)
        )
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_limit_bytes=_XGRAMMAR_CACHE_BYTES, enable_dynamic_compilation=True
        )

    def build(self, grammar: Grammar) -> tuple[Callable[[], Matcher], int]:
        """What opens a matcher, and about how many bytes it holds."""
        is_tag = grammar.syntax == "structural_tag"
        try:
            built = (self._compiler.compile_structural_tag if is_tag else self._compiler.compile_grammar)(
                grammar.source
            )
        except RuntimeError as error:
            raise BackendError(str(error)) from None
        text, ends = self._tokens.text(grammar), self._tokens.ends
        size = _BASE_BYTES + _BYTES_PER_CHAR * len(grammar.source)
        return lambda: _XgrammarMatcher(self._library.GrammarMatcher(built), text, ends), size


class _XgrammarMatcher:
    def __init__(self, inner: Any, text: Bitmask, ends: Bitmask) -> None:
        self._inner = inner
        self._text = text
        self._legal = text | ends

    def fill_mask(self, mask: Bitmask) -> None:
        self._inner.fill_next_token_bitmask(mask)
        mask &= self._legal

    def accept(self, token: int) -> bool:
        return _has(self._text, token) and bool(self._inner.accept_token(token))

    def rollback(self, tokens: int) -> None:
        if tokens:
            self._inner.rollback(tokens)

    def forced_bytes(self) -> bytes:
        text: str = self._inner.find_jump_forward_string()  # Whole characters only.
        return text.encode()


class Llguidance:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = _Tokens(vocabulary)
        self._tokenizer = llguidance.LLTokenizer(_Table(vocabulary), eos_token=sorted(vocabulary.end_tokens))  # type: ignore[arg-type]

    def build(self, grammar: Grammar) -> tuple[Callable[[], Matcher], int]:
        """What opens a matcher, and about how many bytes it holds."""
        source = llguidance.LLMatcher.grammar_from_lark(grammar.source)
        start = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LLGUIDANCE_LIMITS)
        _raise_if_failed(start)
        text, ends = self._tokens.text(grammar), self._tokens.ends
        size = _BASE_BYTES + _BYTES_PER_CHAR * len(grammar.source)
        # A deep copy shares no lexer, so one request can neither block nor exhaust another's.
        return lambda: _LlguidanceMatcher(start.deep_copy(), text, ends), size


class _Table:
    """The vocabulary as llguidance reads it."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encode = vocabulary.encode
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens = list(vocabulary.pieces)
        self.special_token_ids = sorted(vocabulary.control | vocabulary.end_tokens)

    def __call__(self, text: str) -> list[int]:
        return self._encode(text)


class _LlguidanceMatcher:
    def __init__(self, inner: llguidance.LLMatcher, text: Bitmask, ends: Bitmask) -> None:
        self._inner = inner
        self._text = text
        self._ends = ends

    def fill_mask(self, mask: Bitmask) -> None:
        computed = np.frombuffer(self._inner.compute_bitmask(), dtype=np.int32)
        _raise_if_failed(self._inner)
        np.bitwise_and(computed[: len(mask)], self._text, out=mask)
        if self._inner.is_accepting():
            mask |= self._ends

    def accept(self, token: int) -> bool:
        accepted = _has(self._text, token) and self._inner.try_consume_tokens([token]) == 1
        _raise_if_failed(self._inner)
        return accepted

    def rollback(self, tokens: int) -> None:
        self._inner.rollback(tokens)
        _raise_if_failed(self._inner)

    def forced_bytes(self) -> bytes:
        return self._inner.compute_ff_bytes()


def _raise_if_failed(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise BackendError(matcher.get_error())
