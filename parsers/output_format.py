"""How one model writes its turn: a reasoning format and a tool format, bound to its vocabulary."""

import logging
from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from ..schemas.errors import SetupError
from .alphabet import Alphabet
from .detection import detect_reasoning, tool_candidates
from .fingerprint import format_fingerprint
from .formats import REASONING_FORMATS, ReasoningFormat
from .phases import PhaseTable
from .tool_formats import TOOL_FORMATS, ToolFormat
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)

# `auto` takes the first format for which the chat template contains all of these strings.
_REASONING_HINTS = {
    "openai_gptoss": ["<|channel|>", "analysis"],
    "kimi_k3": ["<|open|>", "think"],
    "minimax_m3": ["mm:think"],
    "seed_oss": ["seed:think"],
    "gemma4": ["<|channel>", "thought"],
    "mistral": ["[THINK]"],
    "granite": ["my thought process"],
    "granite3_3": ["<think>", "<response>", "<|start_of_role|>"],
    "hunyuan_a13b": ["<think>", "<|extra_0|>"],
    "minimax_m2": ["</think>", "minimax:tool_call"],
    "kimi_k2": ["</think>", "<|im_middle|>"],
    "glm45": ["</think>", "[gMASK]"],
    "step3": ["<think>", "<|BOT|>"],
    "deepseek_v3": ["</think>", "<｜Assistant｜>", "thinking"],
    "step3p5": ["</think>", "<|im_start|>", "<function=", "bos_token"],
    "qwen3": ["</think>", "<|im_start|>", "last_query_index"],
    "olmo3": ["<think>", "<functions>"],
}
_TOOL_HINTS = {
    "openai": ["<|channel|>", "functions."],
    "kimi_k3": ["<|open|>", "argument"],
    "kimi_k2": ["<|tool_calls_section_begin|>"],
    "deepseek_v31": ["<｜tool▁calls▁begin｜>", "['name'] + '<｜tool▁sep｜>'"],
    "glm45": ["<tool_call>", "<arg_key>"],
    "qwen3_xml": ["<tool_call>", "<function="],
    "hermes": ["<tool_call>", '"name"', '"arguments"'],
    "llama3_json": ["<|start_header_id|>", '"parameters"'],
}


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
    chat_template: str | None = None,
    *,
    reasoning_parser: str = "auto",
    tool_call_parser: str = "auto",
    rendered: Iterable[str] | None = None,
) -> OutputFormat:
    """`auto` goes by the vocabulary and by `rendered`: the texts that the chat template writes for a few probes.

    The probes should be a lone user message with thinking on, and with it off (no tools and no system message); a
    prompt with tools; and a past call that has arguments and reasoning, followed by its result. Leave out any that the
    template refuses. `chat_template` is searched only if `rendered` is None, as in release 1.
    """
    text = None if rendered is None else "\0".join(rendered)
    check_parser_names(reasoning_parser, tool_call_parser)
    if reasoning_parser == "auto":
        reasoning_parser = (
            _detect_reasoning(vocabulary, chat_template) if text is None else detect_reasoning(vocabulary, text)
        )
        log.info("reasoning parser: %s (chosen from the chat template and the tokenizer)", reasoning_parser)
    reasoning = REASONING_FORMATS.get(reasoning_parser)
    if tool_call_parser == "auto":
        found = (
            _first_match(_TOOL_HINTS, chat_template or "")
            if text is None
            else next(tool_candidates(vocabulary, text), None)
        )
        tool_call_parser = found if found and _can_read(TOOL_FORMATS[found], reasoning) else "none"
        log.info("tool call parser: %s (chosen from the chat template and the reasoning parser)", tool_call_parser)
    tools = TOOL_FORMATS.get(tool_call_parser)
    if tools and not _can_read(tools, reasoning):
        raise SetupError(
            f"--tool-call-parser {tools.name} needs --reasoning-parser {tools.reasoning}, not {reasoning_parser}"
        )
    return OutputFormat(vocabulary, reasoning, tools)


def _can_read(tools: ToolFormat, reasoning: ReasoningFormat | None) -> bool:
    """Whether the tool format works with this reasoning format. A plugin's variant does, if it has the same `close`."""
    if tools.reasoning is None:
        return True
    return reasoning is not None and reasoning.closes == REASONING_FORMATS[tools.reasoning].closes


def _check_name(flag: str, name: str, known: Collection[str]) -> None:
    names = ["auto", "none", *sorted(known)]
    if name not in names:
        raise SetupError(f"{flag} {name!r} is unknown; the known names are {', '.join(names)}")


def _detect_reasoning(vocabulary: Vocabulary, template: str | None) -> str:
    if name := _first_match(_REASONING_HINTS, template or ""):
        return name
    # No family matches. Take any format, also a plugin's, whose markers are in the template or in the tokenizer.
    pairs = {name: {format.opens[0], format.closes[0]} for name, format in REASONING_FORMATS.items()}
    in_template = (name for name, pair in pairs.items() if any(marker in (template or "") for marker in pair))
    in_tokenizer = (name for name, pair in pairs.items() if pair <= vocabulary.added.keys())
    return next(chain(in_template, in_tokenizer), "none")


def _first_match(hints: Mapping[str, list[str]], template: str) -> str | None:
    return next((name for name, wanted in hints.items() if all(hint in template for hint in wanted)), None)
