"""Drives grammars in tests."""

import json
import random
from functools import cache

import numpy as np

from headrace.parsers.vocabulary import Vocabulary
from headrace.schemas.grammar import Constraint
from headrace.stages.compile.probe import GrammarProbe
from headrace.stages.grammar.matchers import Matchers

END, OTHER_END, CALL, PADDING = 256, 257, 258, 259
BYTES = Vocabulary(
    pieces=(*(bytes([byte]) for byte in range(256)), b"<|end|>", b"<|eot|>", b"<|call|>", b"", b"true", b'": "'),
    added={"<|end|>": END, "<|eot|>": OTHER_END, "<|call|>": CALL},
    control=frozenset({END, OTHER_END, CALL}),
    end_tokens=frozenset({END, OTHER_END}),
    encode=lambda text: list(text.encode()),
)
"""A token for each byte, so that a test can offer any text."""


def constraint_of(value, kind="json", **fields):
    source = value if isinstance(value, str) else json.dumps(value)
    return Constraint(kind=kind, source=source, **{"param": "field"} | fields)


@cache
def _tools(vocabulary):
    return GrammarProbe(vocabulary), Matchers(vocabulary)


def compiled(value, kind="json", vocabulary=BYTES, **fields):
    """Compiles in this process. Raises `Refusal`."""
    return _tools(vocabulary)[0].choose_grammar(constraint_of(value, kind, **fields))


def open_matcher(grammar, vocabulary=BYTES):
    return _tools(vocabulary)[1].open(grammar)


def legal_tokens(matcher, vocabulary=BYTES):
    mask = np.full(-(-len(vocabulary) // 32), -1, dtype=np.int32)
    matcher.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def admits(grammar, text, vocabulary=BYTES):
    matcher = open_matcher(grammar, vocabulary)
    tokens = vocabulary.encode(text) if isinstance(text, str) else text
    return all(map(matcher.accept, tokens)) and min(vocabulary.end_tokens) in legal_tokens(matcher, vocabulary)


def wander(grammar, seed, limit=3000):
    """A random text of the grammar, or None where it is not finished within the limit. Fails at a dead end."""
    chooser, matcher, written = random.Random(seed), open_matcher(grammar), b""
    for _ in range(limit):
        legal = legal_tokens(matcher)
        assert legal, f"no token can follow {written!r}"
        closers = [token for token in legal if token in (END, *b'"]},')]
        token = chooser.choice(closers if closers and chooser.random() < 0.3 else legal)
        if token in BYTES.end_tokens:
            return written.decode()
        assert matcher.accept(token)
        written += BYTES.pieces[token]
    return None
