"""Compiles chat templates with the Jinja settings and helpers that transformers gives them.

Every stage renders probes at start, and importing transformers for that would slow each one's start. The tests compare
the two on every template at hand.
"""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ...schemas.errors import SetupError

# Kimi K2's template queues call ids in a list. This is safe, because a template sees only per-request copies.
_ALLOWED: dict[type, tuple[str, ...]] = {
    list: ("append", "extend", "insert", "pop", "remove"),
    dict: ("pop", "setdefault", "update"),
}


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr in _ALLOWED.get(type(obj), ()) or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Refuses names that begin with an underscore, through which a template could reach Python's own hooks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {name!r}")
        Namespace.__setitem__(self, name, value)


class _Dict:
    """Builds dicts. The class `dict` itself would give a template its unbound methods."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(
    raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form), namespace=_Namespace, dict=_Dict()
)


@cache
def compile_template(source: str) -> Template:
    try:
        return _SANDBOX.from_string(source)
    except TemplateSyntaxError as error:
        raise SetupError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None


@cache
def variables_of(source: str) -> list[str]:
    """The names that the template looks up. Only a probe can tell what each of them does."""
    return sorted(meta.find_undeclared_variables(_SANDBOX.parse(source)))
