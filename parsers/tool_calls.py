"""Turns the text of tool calls into names and JSON arguments, piece by piece.

The grammar has already forced the text into its format, so this parser does not validate it.
The parser is one generator, which waits at each `yield` for more text.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

from ..schemas.turn import Tool
from .arguments import PYTHON_WORDS, ValueReader
from .scanner import BLANKS, Scanner
from .tool_formats import NOT_IN_NAME, KeyValueSyntax, LiteralSyntax, ToolFormat

_NOT_IN_WORD = re.compile(r"[^A-Za-z]")
_JSON_PUNCTUATION = re.compile(r'["\\{}]')
_Steps = Generator[None, None, Any]


class CallPiece(NamedTuple):
    name: str | None
    """Set on the piece that starts a call."""
    arguments: str


class CallParser:
    def __init__(self, format: ToolFormat, tools: Iterable[Tool]) -> None:
        self.whole = False
        """Whether there are calls, and the arguments of the last one are closed."""
        self._format = format
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._text = ""
        self._pieces: list[CallPiece] = []
        self._steps = self._read_calls()

    def feed(self, text: str) -> list[CallPiece]:
        self._text += text
        next(self._steps)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_calls(self) -> _Steps:
        format = self._format
        openers = [opener + format.before_calls for opener in format.openers([])]
        leads = openers
        while True:
            yield from self._until([format.before_name] if format.before_name else leads)
            leads = [format.separator] if format.separator and not format.repeats_opener else openers
            self.whole = False
            name = yield from self._word(NOT_IN_NAME)
            self._pieces.append(CallPiece(name, ""))
            if format.key_values:
                yield from self._read_key_values(format.key_values, self._schemas.get(name, {}))
            elif format.literals:
                yield from self._read_literals(format.literals)
            else:
                yield from self._read_object()
            self.whole = True

    def _read_object(self) -> _Steps:
        yield from self._until(["{"])
        self._write("{")
        depth, in_string, start = 1, False, 0
        while depth:
            mark = _JSON_PUNCTUATION.search(self._text, start)
            if mark is None:
                start = max(start - len(self._text), 0)  # After a final backslash, skip the next character too.
                self._write(self._text)
                self._text = ""
                yield
                continue
            start = mark.end()
            if mark[0] == "\\":
                start += 1
            elif mark[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if mark[0] == "{" else -1
        self._write(self._text[:start])
        self._text = self._text[start:]

    def _read_key_values(self, syntax: KeyValueSyntax, schema: dict[str, Any]) -> _Steps:
        self._write("{")
        comma = ""
        while (yield from self._until([syntax.before_key, self._format.after_call.strip()])) == syntax.before_key:
            key_pieces: list[str] = []
            head: list[str] = []
            yield from self._until([syntax.after_key], key_pieces.append)
            if syntax.before_value:
                yield from self._until([syntax.before_value], head.append)
            key = "".join(key_pieces)
            if syntax.escapes_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            self._write(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            value = ValueReader(schema, key, head="".join(head), padding=syntax.padding, write=self._write)
            yield from self._read_value(value, syntax.after_value)
            comma = ", "
        self._write("}")

    def _read_value(self, value: ValueReader, closer: str) -> _Steps:
        marks = [closer, '"'] if value.may_be_nested_json else [closer]
        while (yield from self._until(marks, value.feed)) != closer:
            quoted = value.is_nested_json
            value.feed('"')
            while quoted:  # A quoted string inside an object or an array may contain the closing tag.
                mark = yield from self._until(['"', '\\"', "\\\\"], value.feed)
                value.feed(mark)
                quoted = mark != '"'
        value.close()

    def _read_literals(self, syntax: LiteralSyntax) -> _Steps:
        yield from self._until([syntax.brackets[0]])
        self._write("{")
        closers, at_key = ["}"], True
        while closers:
            while not (text := self._text.lstrip(BLANKS)):
                self._text = ""
                yield
            self._text, char = text, text[0]
            is_bare_key = at_key and char != syntax.brackets[1] and (len(closers) == 1 or not syntax.python)
            at_key = False
            if is_bare_key:
                pieces: list[str] = []
                yield from self._until([syntax.assign], pieces.append)
                self._write(json.dumps("".join(pieces).rstrip(BLANKS), ensure_ascii=False) + ": ")
            elif any(quote[0] == char for quote in syntax.quotes):
                yield from self._read_string((yield from self._until(list(syntax.quotes))), escapes=syntax.python)
            elif char in "TFN":
                word: str = yield from self._word(_NOT_IN_WORD)
                self._write(PYTHON_WORDS.get(word, word))
            else:
                self._text = text[1:]
                if char in "{[":
                    closers.append("}" if char == "{" else "]")
                self._write(closers.pop() if char in ("}", "]", syntax.brackets[1]) else char + " " * (char in ",:"))
                at_key = char in "{," and closers[-1] == "}"

    def _read_string(self, quote: str, *, escapes: bool) -> _Steps:
        def write_plain(text: str) -> None:
            self._write(json.dumps(text, ensure_ascii=False)[1:-1])

        self._write('"')
        while (yield from self._until([quote, "\\"] if escapes else [quote], write_plain)) != quote:
            while not self._text:
                yield
            char, self._text = self._text[0], self._text[1:]
            self._write(char if char == "'" else "\\" + char)
        self._write('"')

    def _word(self, ending: re.Pattern[str]) -> _Steps:
        """Take and return the text before the next match of `ending`."""
        while not (end := ending.search(self._text)):
            yield
        word, self._text = self._text[: end.start()], self._text[end.start() :]
        return word

    def _until(self, markers: list[str], take: Callable[[str], None] | None = None) -> _Steps:
        """Pass the text before the next of `markers` to `take`, and return that marker."""
        scanner = Scanner(markers)
        while True:
            before, marker, self._text = scanner.split(self._text)
            if take and before:
                take(before)
            if marker:
                return marker
            yield

    def _write(self, arguments: str) -> None:
        if arguments:
            self._pieces.append(CallPiece(None, arguments))
