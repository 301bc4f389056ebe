"""How one model writes its turn: a reasoning format and a tool format, bound to its vocabulary."""

import logging
from collections.abc import Collection, Iterable

from ..schemas.errors import SetupError
from .alphabet import Alphabet
from .detection import detect_reasoning, tool_candidates
from .fingerprint import format_fingerprint
from .formats import REASONING_FORMATS, ReasoningFormat
from .phases import PhaseTable
from .tool_formats import TOOL_FORMATS, ToolFormat
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)


class OutputFormat:
    def __init__(self, vocabulary: Vocabulary, reasoning: ReasoningFormat | None, tools: ToolFormat | None) -> None:
        self.vocabulary = vocabulary
        self.reasoning = reasoning
        self.tools = tools
        self.reasoning_name = reasoning.name if reasoning else "none"
        self.tool_name = tools.name if tools else "none"
        self.fingerprint = format_fingerprint(vocabulary.fingerprint, reasoning, tools)
        markers = (*reasoning.markers, reasoning.forced_closing) if reasoning else ()
        self.alphabet = Alphabet(vocabulary, (*markers, *(tools.implicit if tools else ())))
        self._tables = {
            (has_grammar, calls): PhaseTable(
                self.alphabet, reasoning, tools if calls else None, has_grammar=has_grammar
            )
            for has_grammar, calls in ((False, False), (True, False), (True, True))
        }

    def table(self, *, gated: bool, tools: bool) -> PhaseTable:
        """`gated` means that the turn has a grammar. Release 1 published this keyword."""
        return self._tables[gated, tools]


def check_parser_names(reasoning_parser: str, tool_call_parser: str) -> None:
    _check_name("--reasoning-parser", reasoning_parser, REASONING_FORMATS)
    _check_name("--tool-call-parser", tool_call_parser, TOOL_FORMATS)


def resolve_output_format(
    vocabulary: Vocabulary,
    rendered: Iterable[str] | None = None,
    *,
    reasoning_parser: str = "auto",
    tool_call_parser: str = "auto",
) -> OutputFormat:
    """`auto` goes by the vocabulary and by `rendered`: the texts that the chat template writes for a few probes.

    The probes are a lone user message with thinking on and off, a prompt with tools, and a past call with reasoning.
    """
    check_parser_names(reasoning_parser, tool_call_parser)
    text = "\0".join(rendered or ())
    if reasoning_parser == "auto":
        reasoning_parser = detect_reasoning(vocabulary, text)
        log.info("reasoning parser: %s (chosen from the chat template and the tokenizer)", reasoning_parser)
    reasoning = REASONING_FORMATS.get(reasoning_parser)
    if tool_call_parser == "auto":
        tool_call_parser = readable_or_none(next(tool_candidates(vocabulary, text), None), reasoning)
        log.info("tool call parser: %s (chosen from the chat template and the tokenizer)", tool_call_parser)
    tools = TOOL_FORMATS.get(tool_call_parser)
    if tools and not _can_read(tools, reasoning):
        raise SetupError(
            f"--tool-call-parser {tools.name} needs --reasoning-parser {tools.reasoning}, not {reasoning_parser}"
        )
    return OutputFormat(vocabulary, reasoning, tools)


def readable_or_none(tool_format: str | None, reasoning: ReasoningFormat | None) -> str:
    return tool_format if tool_format and _can_read(TOOL_FORMATS[tool_format], reasoning) else "none"


def _can_read(tools: ToolFormat, reasoning: ReasoningFormat | None) -> bool:
    """Whether the tool format works with this reasoning format. A plugin's variant does, if it has the same `close`."""
    if tools.reasoning is None:
        return True
    return reasoning is not None and reasoning.closes == REASONING_FORMATS[tools.reasoning].closes


def _check_name(flag: str, name: str, known: Collection[str]) -> None:
    names = ["auto", "none", *sorted(known)]
    if name not in names:
        raise SetupError(f"{flag} {name!r} is unknown; the known names are {', '.join(names)}")
