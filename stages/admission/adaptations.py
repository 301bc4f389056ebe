"""Ways to rewrite a conversation that a chat template can't take. Each keeps every message's text, in order."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from ...parsers.tool_formats import ResultSyntax, ToolFormat
from ...parsers.tool_writer import write_calls, write_result
from .history import History, Shaped, opening_length

_PLAIN_RESULT = ResultSyntax()


class Adaptation(NamedTuple):
    finding: str
    probes: str
    """Conversations as `probes.conversation` spells them. A template that fails one of them needs the adaptation."""
    apply: Callable[[History, ToolFormat | None], History]


def developer_as_system(history: History, _: object = None) -> History:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in history]


def _join_opening(history: History, _: object) -> History:
    end = opening_length(history)
    return [_joined(history[:end]), *history[end:]] if end else history


def _later_system_as_user(history: History, _: object) -> History:
    end = opening_length(history)
    return history[:end] + _system_as_user(history[end:], None)


def _system_as_user(history: History, _: object) -> History:
    return [each | {"role": "user"} if each["role"] in ("system", "developer") else each for each in history]


def _calls_as_text(history: History, format: ToolFormat | None) -> History:
    if format is None:
        return history
    written: History = []
    for message in history if format.parallel else _one_call_each(history, None):
        if calls := [
            (each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", ())
        ]:
            gap = "\n" if message["content"] and format.between_calls == "\n" else ""
            message = message | {"content": message["content"] + gap + write_calls(format, calls)}
            del message["tool_calls"]
        written.append(message)
    return _results_as_text(written, format)


def _results_as_text(history: History, format: ToolFormat | None, *, stray_only: bool = False) -> History:
    role = format.result.role if format and not stray_only else "user"
    written: History = []
    for is_result, run in groupby(history, lambda message: message["role"] == "tool"):
        if not is_result or (stray_only and written and "tool_calls" in written[-1]):
            written += run
            continue
        texts = [_result_text(each, format, role) for each in run]
        written += [{"role": role, "content": text} for text in (["\n".join(texts)] if role == "user" else texts)]
    return written


def _result_text(result: Shaped, format: ToolFormat | None, role: str) -> str:
    if format and (format.result.before or role != "user"):
        return write_result(format, result.get("name", "tool"), result["content"])
    # Without a role or a wrapper of its own, a result would read as the user's words.
    return f"{_PLAIN_RESULT.before}{result['content']}{_PLAIN_RESULT.after}"


def _one_call_each(history: History, _: object) -> History:
    """Give each call its own message, followed by its result. A result without an id answers the next call."""
    split: History = []
    waiting: History = []  # In reverse, so that the next one is popped.
    for message in history:
        while waiting:
            split.append(waiting.pop())
            if message["role"] == "tool" and message.get("tool_call_id") in (
                None,
                split[-1]["tool_calls"][0].get("id"),
            ):
                break
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(others)]
            waiting.append(message | {"tool_calls": [first]})
        else:
            split.append(message)
    return split + waiting[::-1]


def _without_empty_answers(history: History, _: object) -> History:
    return [
        each for each in history if each["role"] != "assistant" or each["content"].strip() or "tool_calls" in each
    ] or [{"role": "user", "content": ""}]


def _join_neighbours(history: History, _: object) -> History:
    runs: list[History] = []
    for message in history:
        last = runs[-1][-1] if runs else {}
        if message["role"] == last.get("role") != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) for run in runs]


def _joined(run: History) -> Shaped:
    texts = {key: "\n\n".join(filter(None, (each.get(key) for each in run))) for key in ("content", "reasoning")}
    return run[-1] | {key: text for key, text in texts.items() if text}


def _text_before_calls(history: History, _: object) -> History:
    split: History = []
    for message in history:
        if "tool_calls" in message and message["content"]:
            split.append({"role": "assistant", "content": message["content"], "leads_to_calls": True})
            message = message | {"content": ""}
        split.append(message)
    return split


def _user_first(history: History, _: object) -> History:
    at = opening_length(history)
    if at < len(history) and history[at]["role"] == "user":
        return history
    return [*history[:at], {"role": "user", "content": ""}, *history[at:]]


def _answer_before_user(history: History, _: object) -> History:
    bridged: History = []
    for message in history:
        if message["role"] == "user" and bridged and (bridged[-1]["role"] == "tool" or "tool_calls" in bridged[-1]):
            bridged.append({"role": "assistant", "content": "..."})
        bridged.append(message)
    return bridged


ADAPTATIONS = (
    Adaptation("developer messages become system messages", "du sdu dsu uadu", developer_as_system),
    Adaptation("opening system messages are joined", "ssu", _join_opening),
    Adaptation("later system messages become user messages", "uasu suasu", _later_system_as_user),
    Adaptation("the system message becomes a user message", "su", _system_as_user),
    Adaptation("past calls and results are written as text", "uc|uct", _calls_as_text),
    Adaptation("results are written as text", "uct", _results_as_text),
    Adaptation("each call gets its own message", "uCtt", _one_call_each),
    Adaptation(
        "a result without a call becomes a user message",
        "ut uat",
        lambda history, format: _results_as_text(history, format, stray_only=True),
    ),
    Adaptation("empty answers are left out", "ueu", _without_empty_answers),
    Adaptation("neighbours of one role are joined", "uu uaau", _join_neighbours),
    Adaptation("text before a call gets its own message", "umt umtmtau", _text_before_calls),
    Adaptation("an empty user message is put first", "au ct s", _user_first),
    Adaptation("a short answer is put between a call and a user message", "uctu ucu", _answer_before_user),
)


def list_tools(history: History, tools: list[Shaped], format: ToolFormat) -> History:
    """Describe the tools at the end of the opening system messages, for a template that does not."""
    sections = ["## Tools\nThese tools are available to you:"]
    for function in (tool["function"] for tool in tools):
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        sections.append(f"### {function['name']}\nDescription: {function.get('description', '')}")
        sections.append(f"Parameters: {parameters}")
    call = write_calls(format, [("NAME", {"PARAMETER": "VALUE"})])
    sections.append(f"Call a tool in exactly this form, with arguments that fit its Parameters:\n{call}")
    at = opening_length(history)
    return [_joined([*history[:at], {"role": "system", "content": "\n\n".join(sections)}]), *history[at:]]
