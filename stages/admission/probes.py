"""Learns what one chat template does by rendering small conversations, and checks that it shows all of a real one."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import count, product
from typing import Any

from ...parsers.tool_formats import ToolFormat
from ..checkpoint.sandbox import compile_template, variables_of
from .adaptations import ADAPTATIONS, Adaptation, developer_as_system
from .history import History, Shaped, link_results, opening_length, with_arguments

Variables = Mapping[str, Any]

_TAG = f"t{secrets.token_hex(8)}"
_ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS | {"required": ["city"]}},
}


def conversation(letters: str, id_pattern: str | None = None) -> History:
    """One letter a message: system, developer, user, assistant, tool; an empty answer; a call, two Calls, or mixed
    text and a call. A mixed message also has reasoning."""
    history: History = []
    numbers, unanswered = count(), []
    for letter in letters:
        message: Shaped = {"role": _ROLES.get(letter, "assistant"), "content": "" if letter in "ecC" else "Some text."}
        if letter in "cCm":
            unanswered = [f"call_{next(numbers):024}" for _ in range(1 + (letter == "C"))]
            function = {"name": "probe_tool", "arguments": {"city": "Oslo"}}
            message["tool_calls"] = [{"type": "function", "function": function, "id": id} for id in unanswered]
        if letter == "m":
            message["reasoning"] = "Some thought."
        if letter == "t":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "call_none"
        history.append(message)
    link_results(history, id_pattern)
    return history


class ProbedTemplate:
    """Renders one template, giving it each message and tool in the shape that the probes found it to read."""

    def __init__(self, source: str, special_tokens: Variables) -> None:
        self.source, self._template, self._special_tokens = source, compile_template(source), special_tokens
        self.variables = [name for name in variables_of(source) if name not in special_tokens]
        self.tools_variable, self.id_pattern = "tools", None
        self._text_parts = self._thinking_parts = self._arguments_as_text = self._full_tools = False
        self._tools: list[Shaped] = []
        self._no_tools: list[Shaped] | None = None
        # A `tool_use` template may fail without tools, or loop over them unchecked.
        self._learn(lambda: self.takes("u"), _text_parts=(False, True), _tools=([], [TOOL]), _no_tools=(None, []))
        others = sorted((name for name in self.variables if "tool" in name), key=lambda name: "python" in name)
        self.lists_tools = self._learn(lambda: self.takes("u", [TOOL]), tools_variable=("tools", *others))
        self._learn(lambda: self.takes("u", [_BARE_TOOL]), _full_tools=(False, True))
        self.shows_calls = self._learn(
            lambda: self.takes("uc|uct") and "{'city'" not in self.probe("uct"),
            _arguments_as_text=(False, True),
            id_pattern=(None, "call{number:05}"),
        ) or self.takes("uc|uct")
        reasoned = conversation("ua")
        reasoned[1]["reasoning"] = "Some thought."
        self._learn(
            lambda: _shows_thought(self.probe(reasoned) + self.probe("umt")),
            _thinking_parts=(False, True),
        )
        # A template that prints any role that it is given says nothing about the roles that its model knows.
        as_developer, as_made_up = (self.probe([{"role": role, "content": "Hi"}]) for role in ("developer", "probe"))
        self.knows_developer = self.takes("du") and as_developer != as_made_up.replace("probe", "developer")

    def _learn(self, works: Callable[[], bool], **options: tuple[Any, ...]) -> bool:
        """Set these attributes to the first values with which the probe works. If there are none, to the first."""
        choices = [dict(zip(options, values, strict=True)) for values in product(*options.values())]
        for choice in choices:
            vars(self).update(choice)
            if works():
                return True
        vars(self).update(choices[0])
        return False

    def render(self, history: History, tools: list[Shaped], variables: Variables, *, begin_turn: bool = True) -> str:
        """A template is a program, so this can raise anything."""
        if self._full_tools:
            blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
            tools = [tool | {"function": tool["function"] | blank | tool["function"]} for tool in tools]
        given = {"documents": None, "tools": deepcopy(self._no_tools), **self._special_tokens, **deepcopy(variables)}
        given |= {self.tools_variable: deepcopy(tools)} if tools else {}
        return self._template.render(
            given, messages=list(map(self._message, history)), add_generation_prompt=begin_turn
        )

    def _message(self, message: Shaped) -> Shaped:
        shaped = with_arguments(message, _as_json if self._arguments_as_text else deepcopy)
        parts = [{"type": "text", "text": message["content"]}]
        if reasoning := message.get("reasoning"):
            shaped |= {"reasoning_content": reasoning, "thinking": reasoning}
            parts[:0] = [{"type": "thinking", "thinking": reasoning}] * self._thinking_parts
        return shaped | {"content": parts} if self._text_parts or len(parts) > 1 else shaped

    def probe(
        self, history: History | str, tools: list[Shaped] | None = None, variables: Variables | None = None
    ) -> str:
        """The prompt, or an empty string if the template raises."""
        history = conversation(history, self.id_pattern) if isinstance(history, str) else history
        try:
            return self.render(history, tools or self._tools, variables or {})
        except Exception:  # noqa: BLE001 - That the template refuses a probe is a finding.
            return ""

    def shows(self, history: History, tools: list[Shaped], variables: Variables, *, begin_turn: bool = True) -> bool:
        """Whether each tool reaches the prompt, and each text and call does so in order. Raises as `render` does.

        Each is given a unique tag, because a short text could also occur in the template's own words.
        """
        numbers = count()
        tags: list[list[str]] = [[]]  # Those of the tools, and then those of each message.

        def tag() -> str:
            tags[-1].append(f"{_TAG}{next(numbers)}x")
            return tags[-1][-1]

        tools = [each | {"function": each["function"] | {"name": each["function"]["name"] + tag()}} for each in tools]
        tagged = []
        for message in history:
            tags.append([])
            content = message["content"] + tag() if message["content"].strip() else message["content"]
            tagged.append(with_arguments(message | {"content": content}, lambda _: {"city": tag()}))
        text = self.render(tagged, tools, variables, begin_turn=begin_turn)
        # Some makers put the tools or the opening system messages beside the last question, so those may be anywhere.
        end = 1 + opening_length(history)
        return all(_in_order(groups, text) for groups in (tags[:1], tags[1:end], tags[end:]))

    def takes(self, history: History | str, tools: list[Shaped] | None = None) -> bool:
        """Whether the template shows all of a probe. Letters may give alternatives, as in `uc|uct`."""
        if isinstance(history, str):
            return any(self.takes(conversation(each, self.id_pattern), tools) for each in history.split("|"))
        try:
            return self.shows(history, tools or self._tools, {})
        except Exception:  # noqa: BLE001 - That the template refuses a probe is a finding.
            return False

    def writable(self, format: ToolFormat | None) -> ToolFormat | None:
        """The format, with results given to the user's role if the template has no place for the format's own."""
        if format is None or self.takes([*conversation("ua"), {"role": format.result.role, "content": "Some text."}]):
            return format
        return with_results_from_user(format)

    def adaptations(self, format: ToolFormat | None, tools: list[Shaped]) -> list[Adaptation]:
        """Those that the template needs. Each is probed on what the earlier ones have left."""
        needed: list[Adaptation] = []

        def calls_for(adaptation: Adaptation, letters: str) -> bool:
            if not (format or self.shows_calls) and set(letters) & set("cCm"):
                return False  # Such a conversation is refused.
            history = conversation(letters, self.id_pattern)
            history = history if self.knows_developer else developer_as_system(history)
            for earlier in needed:
                history = earlier.apply(history, format)
            return adaptation.apply(history, format) != history and not self.takes(history, tools)

        for adaptation in ADAPTATIONS:
            probes = (probe.split("|") for probe in adaptation.probes.split())
            if any(all(calls_for(adaptation, letters) for letters in alternatives) for alternatives in probes):
                needed.append(adaptation)
        return needed


def without_tags(text: str) -> str:
    return re.sub(rf"{_TAG}\d+x", "", text)


def with_results_from_user(format: ToolFormat) -> ToolFormat:
    return replace(format, result=replace(format.result, role="user"))


def _shows_thought(text: str) -> bool:
    """A template that does not know content parts prints them as data, which does not count."""
    return "Some thought." in text and not re.search("""['"]thinking['"]""", text)


def _in_order(groups: list[list[str]], text: str) -> bool:
    start = 0
    for group in groups:
        places = [text.find(each, start) for each in group]
        if -1 in places:
            return False
        start = max(places, default=start)
    return True


def _as_json(arguments: Shaped) -> str:
    return json.dumps(arguments, ensure_ascii=False)
