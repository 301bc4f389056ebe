"""Release 1's names for `output_format`, kept for programs that build an `Engine`.

They pass a template's source, so `resolve_dialect` searches it as release 1 did, and chooses what release 1 chose.
"""

from collections.abc import Mapping

from .detection import reasoning_by_markers
from .formats import REASONING_FORMATS
from .output_format import OutputFormat as Dialect
from .output_format import readable_or_none, resolve_output_format
from .vocabulary import Vocabulary

__all__ = ["Dialect", "resolve_dialect"]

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


def resolve_dialect(
    vocabulary: Vocabulary, chat_template: str | None, *, reasoning_parser: str = "auto", tool_call_parser: str = "auto"
) -> Dialect:
    source = chat_template or ""
    if reasoning_parser == "auto":
        reasoning_parser = _first_match(_REASONING_HINTS, source) or reasoning_by_markers(vocabulary, source)
    if tool_call_parser == "auto":
        tool_call_parser = readable_or_none(_first_match(_TOOL_HINTS, source), REASONING_FORMATS.get(reasoning_parser))
    return resolve_output_format(vocabulary, reasoning_parser=reasoning_parser, tool_call_parser=tool_call_parser)


def _first_match(hints: Mapping[str, list[str]], template: str) -> str | None:
    return next((name for name, wanted in hints.items() if all(hint in template for hint in wanted)), None)
