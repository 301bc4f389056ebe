"""Compiles chat templates in transformers' Jinja sandbox, relaxed so that a template may change lists and dicts."""

from functools import cache
from typing import Any

from jinja2 import Template
from transformers.utils.chat_template_utils import _compile_jinja_template

# Kimi K2's template queues call ids in a list. This is safe, because a template sees only per-request copies.
_ALLOWED: dict[type, tuple[str, ...]] = {
    list: ("append", "extend", "insert", "pop", "remove"),
    dict: ("pop", "setdefault", "update"),
}


@cache
def compile_template(source: str) -> Template:
    """Raises `TemplateSyntaxError`."""
    strict = _compile_jinja_template("").environment

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        return name in _ALLOWED.get(type(owner), ()) or bool(strict.is_safe_attribute(owner, name, value))

    sandbox = strict.overlay()
    sandbox.is_safe_attribute = is_safe_attribute
    template: Template = sandbox.from_string(source)
    return template
