"""The compiler's forkserver: it loads the grammar libraries once, and each of its children compiles one constraint."""

import importlib
import sys
import traceback
import types
from typing import Any

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Constraint
from ..grammar.refusal import Refusal
from ..grammar.schema.formats import ENFORCED_FORMATS, format_term
from ..isolation.forkserver import Handler, serve
from .probe import GrammarProbe

_MAX_DETAIL_CHARS = 2000
_WARM_UP = ['{"type": "object"}', '{"type": "string", "$schema": "/draft-07"}', '{"items": [{"enum": [1]}]}']


class _StubModule(types.ModuleType):
    """A stub module in which every name is a class. That is enough for what xgrammar reads from it on import."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


def _import_xgrammar_without_torch() -> None:
    """Import xgrammar without torch and transformers, which cost 2 s and 200 MB for helpers that are not used here."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("tvm_ffi")
    sys.modules.update({name: _StubModule(name) for name in ("torch", "transformers")})
    importlib.import_module("xgrammar")


def _prepare(table: dict[str, Any]) -> Handler:
    _import_xgrammar_without_torch()
    probe = GrammarProbe(
        Vocabulary(
            pieces=tuple(piece.encode("latin-1") for piece in table["pieces"]),
            added=table["added"],
            control=frozenset(table["control"]),
            end_tokens=frozenset(table["end_tokens"]),
            encode=lambda _: [],  # The probe works on bytes, and never needs to tokenize.
        )
    )

    def compile_one(job: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"grammar": probe.choose_grammar(Constraint.model_construct(**job)).model_dump()}
        except Refusal as refusal:
            return vars(refusal) | {"detail": refusal.detail[:_MAX_DETAIL_CHARS]}
        except MemoryError:
            raise
        except Exception:  # noqa: BLE001
            detail = traceback.format_exc()[-_MAX_DETAIL_CHARS:]
            return {"code": "internal", "reason": "the compiler failed on it", "detail": detail}

    # Warm up before forking, so that the children inherit what the libraries build on first use.
    for source in _WARM_UP:
        compile_one({"kind": "json", "source": source, "param": ""})
    for name in ENFORCED_FORMATS:
        format_term(name)
    return compile_one


if __name__ == "__main__":
    serve(_prepare)
