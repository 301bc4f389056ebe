"""Implements `Matcher` on xgrammar and on llguidance, with the same rules for end tokens and control tokens."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import llguidance
import numpy as np

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Grammar
from .bitmask import allows
from .matcher import Bitmask, Matcher
from .syntax import forces_text, is_tag

_T = TypeVar("_T")

_XGRAMMAR_CACHE_BYTES = 64 * 2**20
# Large real schemas exceed llguidance's defaults. A step that uses up these limits takes about a tenth of a second.
_LLGUIDANCE_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_500_000,
    step_max_items=500_000,
    verbose_errors=False,
)


class BackendError(Exception):
    """A library failed on a grammar. The message is the library's own, so it goes only to the log."""


def bitmask_of(tokens: Iterable[int], size: int) -> Bitmask:
    bits = np.zeros(-(-size // 32) * 32, dtype=np.bool_)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


class _Tokens:
    """Masks of the tokens that may be part of an answer's text, and of those that end the turn."""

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
    return 0 <= token < len(mask) * 32 and allows(mask, token)


class Xgrammar:
    def __init__(self, vocabulary: Vocabulary) -> None:
        import xgrammar  # Imported late, so that a compile child can stub out torch first.

        self._library = xgrammar
        self._tokens = _Tokens(vocabulary)
        info = xgrammar.TokenizerInfo(
            list(vocabulary.pieces), vocab_size=len(vocabulary), stop_token_ids=sorted(vocabulary.end_tokens)
        )
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_limit_bytes=_XGRAMMAR_CACHE_BYTES, enable_dynamic_compilation=True
        )

    def build(self, grammar: Grammar) -> Callable[[], Matcher]:
        """Build the grammar, and return a function that opens a matcher for it."""
        compile = self._compiler.compile_structural_tag if is_tag(grammar) else self._compiler.compile_grammar
        try:
            built = compile(grammar.source)
        except RuntimeError as error:
            raise BackendError(str(error)) from None
        text, ends = self._tokens.text(grammar), self._tokens.ends
        return lambda: _XgrammarMatcher(self._library.GrammarMatcher(built), text, ends, forces_text(grammar))


class _XgrammarMatcher:
    def __init__(self, inner: Any, text: Bitmask, ends: Bitmask, forces: bool) -> None:
        self._forces = forces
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
        text: str = self._inner.find_jump_forward_string() if self._forces else ""  # It never cuts a character.
        return text.encode()


class Llguidance:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = _Tokens(vocabulary)
        self._tokenizer = llguidance.LLTokenizer(_Table(vocabulary), eos_token=sorted(vocabulary.end_tokens))  # type: ignore[arg-type]

    def build(self, grammar: Grammar) -> Callable[[], Matcher]:
        """Build the grammar, and return a function that opens a matcher for it."""
        build = partial(llguidance.LLMatcher, self._tokenizer, grammar.source, log_level=0, limits=_LLGUIDANCE_LIMITS)
        lexers = _Lexers(build)
        text, ends = self._tokens.text(grammar), self._tokens.ends
        return lambda: _LlguidanceMatcher(lexers, text, ends, forces_text(grammar))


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


class _Lexer:
    """llguidance shares one lexer among all copies of a matcher, even deep ones: its tables, limit, error and mutex."""

    def __init__(self, start: llguidance.LLMatcher) -> None:
        _raise_if_failed(start)
        self.start = start
        self.lock = threading.Lock()
        """Taken before each call, or llguidance would wait for its mutex with the GIL held, and stall the engine."""


class _Lexers:
    """The lexer that a grammar's requests share, so that they warm its tables for each other. Replaced if it fails."""

    def __init__(self, build: Callable[[], llguidance.LLMatcher]) -> None:
        self._build = build
        self.current = _Lexer(build())

    def renew(self) -> _Lexer:
        self.current = fresh = _Lexer(self._build())
        return fresh


class _LlguidanceMatcher:
    def __init__(self, lexers: _Lexers, text: Bitmask, ends: Bitmask, forces: bool) -> None:
        self._lexers = lexers
        self._text = text
        self._ends = ends
        self._forces = forces
        self._accepted: list[int] = []
        self._start_on(lexers.current)

    def fill_mask(self, mask: Bitmask) -> None:
        computed, may_end = self._call(lambda inner: (inner.compute_bitmask(), inner.is_accepting()))
        np.bitwise_and(np.frombuffer(computed, dtype=np.int32)[: len(mask)], self._text, out=mask)
        if may_end:
            mask |= self._ends

    def accept(self, token: int) -> bool:
        if not (_has(self._text, token) and self._call(lambda inner: inner.try_consume_tokens([token]))):
            return False
        self._accepted.append(token)
        return True

    def rollback(self, tokens: int) -> None:
        self._call(lambda inner: inner.rollback(tokens))
        del self._accepted[len(self._accepted) - tokens :]

    def forced_bytes(self) -> bytes:
        return self._call(lambda inner: inner.compute_ff_bytes()) if self._forces else b""

    def _call(self, work: Callable[[llguidance.LLMatcher], _T]) -> _T:
        with self._lexer.lock:
            outcome = work(self._inner)
        if self._inner.is_error():
            # Other requests may have exhausted the shared lexer, so retry on a fresh one. A second error is real.
            self._start_on(self._lexers.renew())
            with self._lexer.lock:
                for token in self._accepted:  # One by one, so that other threads run in between.
                    self._inner.try_consume_tokens([token])
                outcome = work(self._inner)
            _raise_if_failed(self._inner)
        return outcome

    def _start_on(self, lexer: _Lexer) -> None:
        self._lexer, self._inner = lexer, lexer.start.deep_copy()


def _raise_if_failed(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        raise BackendError(matcher.get_error())
