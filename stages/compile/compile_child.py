"""The compiler's nursery process."""

import importlib
import sys
import traceback
import types
from typing import Any

from ...parsers.vocabulary import Vocabulary
from ...schemas.grammar import Constraint
from ..grammar.refusal import Refusal
from ..grammar.schema.formats import HELD_FORMATS, format_term
from ..isolation.forkserver import Handler, serve
from .probe import GrammarProbe

_MAX_DETAIL_CHARS = 2000
_WARM_UP = ['{"type": "object"}', '{"type": "string", "$schema": "/draft-07"}', '{"items": [{"enum": [1]}]}']


class _Absent(types.ModuleType):
    """Any name in it is a class: enough for the annotations and constants that xgrammar reads on import."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


def _load_xgrammar_alone() -> None:
    """xgrammar imports torch and transformers for helpers that are not used here. They cost 2 s and 200 MB."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("tvm_ffi")
    sys.modules.update({name: _Absent(name) for name in ("torch", "transformers")})
    importlib.import_module("xgrammar")


def _prepare(table: dict[str, Any]) -> Handler:
    _load_xgrammar_alone()
    vetter = GrammarProbe(
        Vocabulary(
            pieces=tuple(piece.encode("latin-1") for piece in table["pieces"]),
            added=table["added"],
            control=frozenset(table["control"]),
            end_tokens=frozenset(table["end_tokens"]),
            encode=lambda _: [],  # Masks and forced text are worked out in bytes.
        )
    )

    def compile_one(job: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"grammar": vetter.vet(Constraint.model_construct(**job)).model_dump()}
        except Refusal as refusal:
            return vars(refusal) | {"detail": refusal.detail[:_MAX_DETAIL_CHARS]}
        except MemoryError:
            raise
        except Exception:  # noqa: BLE001
            detail = traceback.format_exc()[-_MAX_DETAIL_CHARS:]
            return {"code": "internal", "reason": "the compiler failed on it", "detail": detail}

    # What the libraries build on first use is then built once, not in every child.
    for source in _WARM_UP:
        compile_one({"kind": "json", "source": source, "param": ""})
    for name in HELD_FORMATS:
        format_term(name)
    return compile_one


if __name__ == "__main__":
    serve(_prepare)
