"""Prints a request's events to a terminal or a pipe."""

import json
import os
import sys
from collections.abc import AsyncIterator
from typing import TextIO

import click

from ...schemas.base import Value
from ...schemas.errors import Failure
from ...schemas.events import Content, Done, Error, Event, Reasoning, ToolCallDelta
from .common import printable


def write(text: str, file: TextIO | None = None, *, dim: bool = False) -> None:
    """A terminal gets control characters escaped. A pipe gets the text as it is, in UTF-8."""
    file, encoding = file or sys.stdout, "utf-8"
    if file.isatty():
        text = click.style(printable(text), dim=True) if dim and not os.environ.get("NO_COLOR") else printable(text)
        encoding = file.encoding
    file.flush()
    file.buffer.write(text.encode(encoding, "backslashreplace"))
    file.buffer.flush()


def write_json(value: Value) -> None:
    write(json.dumps(value.model_dump(mode="json", exclude_none=True)) + "\n")


def explain(why: Failure) -> str:
    return f"{why.code} in {why.stage}: {why.message}"


def summary_of(done: Done) -> str:
    usage, timings = done.usage, done.timings
    lines = [
        f"prompt: {usage.prompt_tokens:,} tokens, {usage.cached_tokens:,} of them cached",
        f"answer: {usage.completion_tokens:,} tokens, {usage.reasoning_tokens:,} of them reasoning",
    ]
    if timings:
        first_token = "" if timings.first_token_ms is None else f"first token {timings.first_token_ms:,.0f} ms, "
        lines.append(f"timings: queued {timings.queued_ms:,.0f} ms, {first_token}total {timings.total_ms:,.0f} ms")
    return "\n".join(lines)


class Transcript:
    """The answer goes to standard output. Reasoning goes to standard error, dimmed."""

    def __init__(self, aside: TextIO | None = None) -> None:
        self._aside = aside or sys.stderr
        self._open_line: TextIO | None = None
        self._part = ""

    async def show(self, events: AsyncIterator[Event]) -> Done | Error:
        try:
            async for event in events:
                self._add(event)
        finally:
            self._end_line()
        assert isinstance(event, Done | Error)
        return event

    def _add(self, event: Event) -> None:
        match event:
            case Reasoning():
                self._write("reasoning", event.text, self._aside, label="[reasoning] ", dim=True)
            case Content():
                self._write("content", event.text, sys.stdout)
            case ToolCallDelta():
                self._write(f"call {event.index}", event.arguments, sys.stdout, label=f"[call {event.name}] ")

    def _write(self, part: str, text: str, file: TextIO, *, label: str = "", dim: bool = False) -> None:
        if part != self._part:
            self._end_line()
            self._part, text = part, label + text
        if text:
            write(text, file, dim=dim)
            self._open_line = None if text.endswith("\n") else file

    def _end_line(self) -> None:
        file, self._open_line = self._open_line, None
        if file:
            write("\n", file)


async def show_request(events: AsyncIterator[Event], *, as_json: bool) -> Done:
    """Raises for a request that failed or was cancelled."""
    terminal: Event
    if as_json:
        async for terminal in events:
            write_json(terminal)
    else:
        terminal = await Transcript().show(events)
    if isinstance(terminal, Error):
        raise click.ClickException(explain(terminal))
    assert isinstance(terminal, Done)
    if terminal.finish_reason == "cancelled":
        raise click.ClickException("the request was cancelled")
    return terminal
