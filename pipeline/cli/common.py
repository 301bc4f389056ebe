"""What the commands share: flags made from the settings, and text that is safe on a terminal."""

import re
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from ..config.settings import BrokerSettings, flag

F = TypeVar("F", bound=Callable[..., Any])

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """A model's or a user's text, with terminal control characters escaped."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def flags_of(kind: type[BrokerSettings]) -> Callable[[F], F]:
    """A flag for each setting. Those not given arrive as None, for `resolve` to fill in."""

    def decorate(command: F) -> F:
        for name, field in reversed(kind.model_fields.items()):
            declared, help = flag(name), field.description or ""
            options: dict[str, Any] = {"default": None, "metavar": "VALUE"}
            if field.annotation is bool:
                declared, options = f"{declared}/--no-{declared[2:]}", {"default": None}
                help += f" Default: {'on' if field.default else 'off'}."
            elif field.default == ():
                options = {"multiple": True, "metavar": "VALUE"}
            elif field.default is not None:
                help += f" Default: {field.default}."
            for choices in (field.annotation, *get_args(field.annotation)):  # The Literal may be inside an Optional.
                if get_origin(choices) is Literal:
                    options["metavar"] = "|".join(get_args(choices))
            command = click.option(declared, name, help=help, **options)(command)
        return command

    return decorate
