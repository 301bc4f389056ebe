"""Turns constraints into vetted grammars."""

import json
from dataclasses import dataclass
from typing import Self

from ...parsers.vocabulary import Vocabulary
from ...schemas.errors import Failure, failure
from ...schemas.grammar import Constraint, Grammar


@dataclass(frozen=True)
class CompileLimits:
    cpu_s: float = 5.0
    memory_bytes: int = 2**30


class Compiler:
    def __init__(self, vocabulary: Vocabulary, limits: CompileLimits = CompileLimits()) -> None:  # noqa: B008
        self._vocabulary = vocabulary
        self.cache_hits = self.cache_misses = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def compile(self, constraint: Constraint, *, tenant: str = "") -> Grammar | Failure:
        from llguidance import LLMatcher
        from llguidance.gbnf_to_lark import any_to_lark

        source = constraint.source
        if constraint.kind == "structural_tag":
            named = tuple(token for text, token in self._vocabulary.added.items() if text in source)
            return Grammar(backend="xgrammar", syntax="structural_tag", source=source, control_tokens=named)
        try:
            if constraint.kind == "json":
                options = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
                source = "start: %json " + json.dumps(json.loads(source) | {"x-guidance": options})
            elif constraint.kind == "regex":
                source = "start: /" + source.replace("/", "\\/") + "/"
            elif constraint.kind == "choice":
                source = "start: " + " | ".join(map(json.dumps, json.loads(source)))
            else:
                source = any_to_lark(source)
            if not LLMatcher.validate_grammar(source):
                return Grammar(backend="llguidance", syntax="lark", source=source)
        except Exception:  # noqa: BLE001
            pass
        return failure("grammar_invalid", "compile", f"`{constraint.param}` does not compile.", constraint.param)
