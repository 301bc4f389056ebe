"""Finds a model's formats from its vocabulary and from what its chat template writes, never from the source."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain

from .formats import REASONING_FORMATS
from .tool_formats import BUILT_IN_TOOL_FORMATS, TOOL_FORMATS, ToolFormat
from .vocabulary import Vocabulary

# A family is recognised if the rendered text contains all of its strings. The first such family counts.
_REASONING_HINTS = [
    ("openai_gptoss", "<|start|>assistant", "<|channel|>"),
    ("kimi_k3", "<|open|>think"),
    ("minimax_m3", "mm:think>"),
    ("seed_oss", "seed:think>"),
    ("gemma4", "<|channel>thought"),
    ("gemma4", "<|turn>model"),
    ("mistral", "[THINK]"),
    ("granite", "my thought process"),
    ("granite3_3", "<think>", "<response>", "<|start_of_role|>"),
    ("hunyuan_a13b", "<think>", "<|extra_0|>"),
    ("minimax_m2", "<think>", "<minimax:tool_call>"),
    ("kimi_k2", "</think>", "<|im_middle|>"),
    ("glm45", "</think>", "[gMASK]"),
    ("step3", "<think>", "<|BOT|>"),
    ("deepseek_v3", "<｜Assistant｜></think>"),
    ("deepseek_v3", "<｜Assistant｜><think></think>"),
    ("qwen3", "<|im_start|>", "<tools>", "\n</think>\n\n"),
    ("step3p5", "<|im_start|>", "<think>", "<function="),
    ("olmo3", "<think>", "<functions>"),
]
# These are for templates that show no past call in the model's format, but describe one or belong to a known family.
_TOOL_HINTS = [
    ("hermes", '<tool_call>\n{"name": '),
    ("hermes", "<tool_call></tool_call>", '"name"', '"arguments"'),
    ("hermes", "named SmolLM", "Reasoning Mode: "),  # Unsloth's copy of SmolLM3's template leaves tools out.
    ("granite", "<|tool_call|>", "<|start_of_role|>"),
    ("openai", "<|channel|>", "functions"),
    ("kimi_k3", "<|open|>message"),
    ("llama3_json", "<|start_header_id|>", '"parameters"'),
]
# The same, where only the added tokens tell.
_TOOL_TOKENS = {
    "granite": {"<|tool_call|>", "<|start_of_role|>"},
    "lfm2": {"<|tool_call_start|>", "<|tool_call_end|>"},
    "mistral": {"[TOOL_CALLS]", "[ARGS]"},
}


def detect_reasoning(vocabulary: Vocabulary, text: str) -> str:
    families = (name for name, *hints in _REASONING_HINTS if all(hint in text for hint in hints))
    return next(families, None) or reasoning_by_markers(vocabulary, text)


def reasoning_by_markers(vocabulary: Vocabulary, text: str) -> str:
    """Any format, also a plugin's, whose markers are in the text or in the tokenizer."""
    pairs = {name: {format.opens[0], format.closes[0]} for name, format in REASONING_FORMATS.items()}
    in_text = (name for name, pair in pairs.items() if any(marker in text for marker in pair))
    return next(chain(in_text, _among_tokens(pairs, vocabulary)), "none")


def tool_candidates(vocabulary: Vocabulary, text: str) -> Iterator[str]:
    """The tool formats that fit, the best evidence first. At each step a plugin comes before the built-in formats."""
    plugins = {name: each for name, each in TOOL_FORMATS.items() if name not in BUILT_IN_TOOL_FORMATS and each.opener}
    yield from (name for name, each in (plugins | TOOL_FORMATS).items() if each.opener and _shows_call(each, text))
    yield from (name for name, *hints in _TOOL_HINTS if all(hint in text for hint in hints))
    yield from (name for name, each in plugins.items() if each.opener in text or each.opener in vocabulary.added)
    yield from _among_tokens(_TOOL_TOKENS, vocabulary)


def _among_tokens(wanted: Mapping[str, set[str]], vocabulary: Vocabulary) -> Iterator[str]:
    return (name for name, tokens in wanted.items() if tokens <= vocabulary.added.keys())


def _shows_call(format: ToolFormat, text: str) -> bool:
    """Whether the text has a call in this format, from its opener to the start of its arguments."""
    brackets = format.literals.brackets if format.literals else "{}"
    first = format.key_values.before_key if format.key_values else brackets[0]
    after_name = "|".join(_loose(alias).replace(r"\#", r"\d+") for alias in format.after_name)
    start = _loose(format.opener, format.before_calls, format.before_name)
    return bool(re.search(rf"{start}[\w.-]+\s*(?:{after_name})\s*{re.escape(first)}", text))


def _loose(*texts: str) -> str:
    """A pattern for these texts in a row, with any whitespace between them and in place of their own."""
    return r"\s*".join(re.escape(word) for text in texts for word in text.split())
