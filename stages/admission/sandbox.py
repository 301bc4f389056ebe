"""transformers' sandbox for chat templates, in which a template may also keep a list or a dict of its own."""

from functools import cache
from typing import Any

from jinja2 import Template
from transformers.utils.chat_template_utils import _compile_jinja_template

# Kimi K2's template queues call ids in a list. All that a template can reach is a copy, made for one request.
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
