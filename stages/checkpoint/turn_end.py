"""Finds what ends the model's turn in a chat template. A fine-tune often declares only its base model's end token."""

from collections.abc import Collection, Mapping

from ...parsers.formats import REASONING_FORMATS
from .sandbox import compile_template

_ANSWER, _QUESTION = "probe0answer", "probe0question"


def after_answer(source: str, special_tokens: Mapping[str, str], added: Collection[str]) -> str:
    """What the template writes between an answer and the next question, less the reasoning formats' own closers."""
    template = compile_template(source)
    turns = (("user", "Hello"), ("assistant", _ANSWER), ("user", _QUESTION))
    messages = [{"role": role, "content": text} for role, text in turns]
    for tools in (None, list[object]()):  # A `tool_use` template may loop over its tools unchecked.
        try:
            text = template.render(special_tokens, messages=messages, tools=tools, add_generation_prompt=True)
            break
        except Exception:  # noqa: BLE001 - Admission's probes report a template that fails.
            text = ""
    between, found, _ = text.partition(_ANSWER)[2].partition(_QUESTION)
    for format in REASONING_FORMATS.values():
        if format.pause and format.header_end in added and between.startswith(format.pause):
            return ""  # This marker also ends each message inside a turn, so it must not stop the model.
        for closer in filter(None, (format.answer_close, format.turn_close)):
            if between.lstrip().startswith(closer):
                between = between.lstrip().removeprefix(closer)
    return between if found else ""


def end_token(between: str, added: Mapping[str, int], declared: Collection[int]) -> int | None:
    """The token that ends a turn, given `after_answer`'s text. It is a declared one if the template writes any."""
    found = [
        (token not in declared, between.index(text), -len(text), token)
        for text, token in added.items()
        if text.strip() and text in between
    ]
    return min(found)[-1] if found else None
