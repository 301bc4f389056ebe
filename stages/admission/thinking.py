"""Finds by probes what turns a template's thinking on and off, and translates a request's switch and effort into it."""

import re
from typing import Any, get_args

from ...parsers.formats import REASONING_FORMATS
from ...schemas.request import Effort, Request
from .history import History, opening_length
from .probes import ProbedTemplate, conversation

FLAG = re.compile(r"(?<!\S)/(?:no_)?think(?![\w/-])")
"""SmolLM3's switch, which is a word in the system message."""

# These are always set, since a template may read its switch only in some conversations.
_USUAL: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("enabled", "disabled"),
}
_VALUES = [(True, False), ("enabled", "disabled"), ("on", "off"), ("thinking", "chat"), ("think", "no_think")]
_LEVELS: tuple[str, ...] = get_args(Effort)
_PREFERRED_LEVELS = {
    "reasoning_effort": {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    "thinking_effort": {"minimal": "low", "medium": "high", "xhigh": "max"},
}


class Thinking:
    def __init__(self, template: ProbedTemplate) -> None:
        def probe(**variables: Any) -> str:
            return template.probe("u", variables=variables)

        found = {name: _switch_values(template, name) for name in template.variables if name not in _PREFERRED_LEVELS}
        self._switches = {name: values for name, values in found.items() if values}
        self._levels = {
            name: [level for level in _LEVELS if name not in template.variables or probe(**{name: level})]
            for name in _PREFERRED_LEVELS
        }
        self.on, self.off = probe(**self.variables(True, "high")), probe(**self.variables(False, "none"))
        self.has_variable = self.on != self.off
        self.off_by_default = self.has_variable and probe() == self.off
        on, off = (template.probe(_with_flag(conversation("u"), flag)) for flag in ("/think", "/no_think"))
        self._reads_flags = bool(on and off) and _openness(on) > _openness(off)
        self.has_switch = self.has_variable or self._reads_flags
        self.reasons = self.has_switch or _openness(self.on)[0] > 0

    def describe(self) -> str:
        names = [*self._switches, *["/think in the system message"] * self._reads_flags]
        if not self.has_switch:
            return "no switch"
        default = ", off by default" if self.off_by_default else ""
        return f"set by {' or '.join(names) or 'its effort or budget'}{default}"

    def asked(self, request: Request) -> tuple[bool | None, str]:
        """Whether the request turns thinking on or off, and by which field. None leaves it to the template."""
        for name, values in (_USUAL | self._switches).items():
            if (value := request.chat_template_kwargs.get(name)) in values:
                return value == values[0], f"chat_template_kwargs.{name}"
        return None if request.reasoning_effort is None else request.reasoning_effort != "none", "reasoning_effort"

    def variables(self, switch: bool | None, effort: str | None) -> dict[str, Any]:
        if switch is None:
            return {}
        variables = {name: values[not switch] for name, values in (_USUAL | self._switches).items()}
        if not switch:
            variables["thinking_budget"] = 0
        for name, accepted in self._levels.items():
            # A template that refuses some levels lists those that it knows, and `none` may be its only switch.
            checks = len(accepted) < len(_LEVELS)
            if checks and not switch and "none" in accepted:
                variables[name] = "none"
            elif effort and (levels := [level for level in accepted if level != "none"]):
                wanted = _LEVELS.index(_PREFERRED_LEVELS[name].get(effort, effort))
                variables[name] = min(levels, key=lambda level: abs(_LEVELS.index(level) - wanted))
        return variables

    def with_flags(self, history: History, switch: bool | None) -> History:
        """A request's fields win over a flag in its system message."""
        if switch is None or not self._reads_flags:
            return history
        flag = "/think" if switch else "/no_think"
        history = [
            each | {"content": FLAG.sub(flag, each["content"])} if each["role"] in ("system", "developer") else each
            for each in history
        ]
        return history if self.has_variable else _with_flag(history, flag)

    def instruction(self) -> tuple[str, str]:
        """The text that the switch adds to tell the model how to mark its reasoning, and the text that follows it."""
        start = shared_end(self.on[::-1], self.off[::-1])
        end = start + len(self.on) - len(self.off)
        is_inserted = start < end and self.on[end:] == self.off[start:] and _openness(self.on[start:end])[1]
        return (self.on[start:end], self.on[end:]) if is_inserted else ("", "")


def shared_end(one: str, other: str) -> int:
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    return next((length for length, (left, right) in pairs if left != right), min(len(one), len(other)))


def _with_flag(history: History, flag: str) -> History:
    if opening_length(history):
        return [history[0] | {"content": f"{history[0]['content']} {flag}"}, *history[1:]]
    return [{"role": "system", "content": flag}, *history]


def _switch_values(template: ProbedTemplate, name: str) -> tuple[Any, Any] | None:
    """The values of this variable that turn thinking on and off, if it is a switch."""
    for values in _VALUES:
        first, second = (template.probe("u", variables={name: value}) for value in values)
        if first and second and first.count("True") != second.count("True"):
            continue  # The template prints the value, so the variable is a text or a number.
        if not first or not second or first == second:
            continue
        if _openness(first) != _openness(second):
            return values if _openness(first) > _openness(second) else values[::-1]
        if values[0] is True and re.search("think|reason", name):  # Gemma's switch writes a token of its own.
            return values[::-1] if re.match("no|skip|disable", name) else values
    return None


def _openness(prompt: str) -> tuple[int, bool]:
    """Whether the prompt's end opens reasoning (1), closes it (-1) or neither; and whether it has an opener at all."""
    formats, end = REASONING_FORMATS.values(), prompt.rstrip()
    opens = tuple(marker.strip() for format in formats for marker in format.opens)
    closes = tuple(marker.strip() for format in formats for marker in (*format.closes, format.answer_open) if marker)
    return end.endswith(opens) - end.endswith(closes), any(marker in prompt for marker in opens)
