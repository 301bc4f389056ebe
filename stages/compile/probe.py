"""Picks a constraint's grammar by trying each candidate as decode would use it: build it, then walk random tokens."""

import json
import random
import re
import time
from collections.abc import Iterator
from itertools import chain

import numpy as np

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Constraint, Grammar
from ..grammar.backends import BackendError, bitmask_of
from ..grammar.language.terms import Term
from ..grammar.matchers import Matchers
from ..grammar.refusal import Refusal, invalid, quoted, too_complex
from .outlining import write_outline
from .tags import from_tag
from .translation import (
    ebnf_term,
    for_xgrammar,
    from_choice,
    from_grammar,
    from_regex,
    from_schema,
    is_lark,
    json_grammar,
    regex_term,
    risky_parts,
    shapes_of,
)

MAX_GRAMMAR_CHARS = 4 * 2**20
# The `accepted` event lists the pointers of the unenforced keywords, and must fit in one broker message.
_MAX_POINTER_BYTES = 1_000_000
# Limits in processor seconds, for a vocabulary of 50,000 tokens. A state's first mask may cost more than later ones.
_MAX_FIRST_MASK_S = 0.25
_MAX_STEP_S = 0.04
_REFERENCE_TOKENS = 50_000
# Tools and single rules have no fallback grammar, so they get more time: a busy host inflates even processor time.
_SLACK = 4
# A walk's (steps, seconds). A user's grammar gets the long walk: it can be ambiguous, and so slow down as text grows.
_SHORT_WALK = (16, 0.03)
_LONG_WALK = (160, 1.0)
_PART_WALK = (12, 0.1)
_ALL_PARTS_S = 1.0
_TRANSLATORS = {"choice": from_choice, "regex": from_regex, "grammar": from_grammar}
_PARSERS = {"regex": regex_term, "grammar": ebnf_term}
_LARK_PLACE = re.compile(r"at ([0-9]+)\(([0-9]+)\)")
_LARK_NAME = re.compile(r'unknown name: "([\w-]+)"')
_OVER_A_LIMIT = re.compile(r"too (?:big|many|complex|deep|expensive)|fuel|limit|exceed", re.IGNORECASE)


def _with_outline(grammar: Grammar, constraint: Constraint) -> Grammar:
    written = json_grammar(shapes_of(constraint.source, closed=False), constraint.layout, has_lexer=True)
    return grammar.model_copy(update={"outline": write_outline(written.root)})


class GrammarProbe:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._matchers = Matchers(vocabulary)
        self._scale = max(1.0, len(vocabulary) / _REFERENCE_TOKENS)
        self._ends = bitmask_of(vocabulary.end_tokens, len(vocabulary))

    def choose_grammar(self, constraint: Constraint) -> Grammar:
        """Return the first candidate that passes, or raise `Refusal`. It can hang or crash, so run it in a child."""
        if constraint.source.encode(errors="ignore").decode() != constraint.source:
            raise invalid("it holds half of a UTF-16 surrogate pair, which is not text")
        is_free_form = constraint.kind == "grammar" or (constraint.kind == "structural_tag" and not constraint.composed)
        scale = self._scale * (_SLACK if constraint.composed else 1)
        refusals = []
        try:
            for grammar, as_written in self._candidates(constraint):
                try:
                    self._walk(grammar, scale, *(_LONG_WALK if is_free_form else _SHORT_WALK))
                    self._walk_parts(as_written)
                    return _with_outline(grammar, constraint) if constraint.closable else grammar
                except BackendError as error:
                    refusals.append(_explain(constraint, str(error)))
                except Refusal as refusal:
                    refusals.append(refusal)
        except RecursionError:
            raise too_complex("its parts refer to each other too deeply. Flatten it") from None
        raise refusals[0]

    def _candidates(self, constraint: Constraint) -> Iterator[tuple[Grammar, list[Term]]]:
        """Each candidate grammar, with those of the user's terms that xgrammar would run as they were written."""
        source, kind = constraint.source, constraint.kind
        if kind == "structural_tag":
            yield from_tag(constraint, self._vocabulary)
            return
        for grammar in from_schema(source, constraint.layout) if kind == "json" else _TRANSLATORS[kind](source):
            terms = [_PARSERS[kind](source)] if kind in _PARSERS and grammar.backend == "xgrammar" else []
            yield grammar, [term for term in terms if for_xgrammar(term) is term]

    def _walk_parts(self, terms: list[Term]) -> None:
        """Walk each rule alone: a walk from the start seldom passes free text, and decode can't stop a slow mask."""
        deadline = time.process_time() + _ALL_PARTS_S
        for part in chain.from_iterable(map(risky_parts, terms)):
            self._walk(part, self._scale * _SLACK, *_PART_WALK)
            if time.process_time() > deadline:
                return

    def _walk(self, grammar: Grammar, scale: float, steps: int, budget_s: float) -> None:
        if len(grammar.source) > MAX_GRAMMAR_CHARS:
            raise too_complex(f"its grammar is over {MAX_GRAMMAR_CHARS} characters long")
        if len(json.dumps(grammar.checked_at_end, ensure_ascii=False).encode()) > _MAX_POINTER_BYTES:
            raise too_complex(f"its `checked_at_end` would take over {_MAX_POINTER_BYTES} bytes. Shorten its names")
        # A garbage collection or a pause of a virtual machine counts as processor time, and can make any one step slow.
        # The walk is seeded, so a step that the grammar makes slow is slow on the second walk too.
        if not any(self._steps_are_fast(grammar, scale, steps, budget_s) for _ in range(2)):
            raise _too_slow()

    def _steps_are_fast(self, grammar: Grammar, scale: float, steps: int, budget_s: float) -> bool:
        """Walk once. A slow first mask is refused at once, because a second walk would find it cached."""
        matcher = self._matchers.open(grammar)
        mask = np.empty_like(self._ends)
        chooser = random.Random(0)
        deadline = time.process_time() + budget_s
        for _ in range(steps):
            started = time.process_time()
            matcher.fill_mask(mask)
            filled = time.process_time()
            if not mask.any():
                raise invalid("it leads to a point where no token of this model can follow")
            legal = np.flatnonzero(np.unpackbits((mask & ~self._ends).view(np.uint8), bitorder="little"))
            if not len(legal):
                break
            if filled - started > _MAX_FIRST_MASK_S * scale:
                raise _too_slow()
            if filled - started > _MAX_STEP_S * scale:
                matcher.fill_mask(mask)
            matcher.forced_bytes()
            if not matcher.accept(int(legal[chooser.randrange(len(legal))])):
                raise BackendError("a token in the mask was refused")
            if time.process_time() - filled > _MAX_STEP_S * scale:
                return False
            if time.process_time() > deadline:
                break
        return True


def _too_slow() -> Refusal:
    return too_complex("each token would take too long to check. Remove nested repeats and ambiguous rules")


def _explain(constraint: Constraint, detail: str) -> Refusal:
    """Explain a backend's error. Only Lark and a tag's structure can be malformed: we wrote all other sources."""
    if "bad_alloc" in detail:
        raise MemoryError
    if not _OVER_A_LIMIT.search(detail.partition("\n")[0]):
        if constraint.kind == "structural_tag":
            return invalid("its parts do not fit together. Check its triggers, tokens, counts and Lark", detail)
        if constraint.kind == "grammar" and is_lark(constraint.source):
            if name := _LARK_NAME.search(detail):
                return invalid(f"the undefined rule {quoted(name[1])} is used", detail)
            if at := _LARK_PLACE.search(detail):
                return invalid(f"the Lark at line {at[1]}, column {at[2]} is malformed or not supported", detail)
            return invalid("the Lark is malformed, or no text can match it", detail)
    return too_complex("it is beyond the grammar engines' limits. Shorten its lists, counts and patterns", detail)
