"""How byte-level tokenizers cut text before they merge. A file holds only a name for it, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str | None = None
    """The regex that splits the text. None means GPT-2's."""
    lone_digits: bool = False
    """Each digit is cut off before the pattern is applied."""
    nfc: bool = False
    ignore_merges: bool = False
    """A word that is in the vocabulary is taken whole."""
    adds_bos: bool = False
    """The default for a file that has no `add_bos_token` key."""


_LLAMA3 = PreTokenizer(_words(_THREE_DIGITS), ignore_merges=True, adds_bos=True)
_QWEN2 = PreTokenizer(_words(_ONE_DIGIT), nfc=True)
_TEKKEN = PreTokenizer(_cased_words(_ONE_DIGIT), ignore_merges=True, adds_bos=True)
_STARCODER = PreTokenizer(lone_digits=True)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": PreTokenizer(_words(_THREE_DIGITS), ignore_merges=True),
    "dbrx": PreTokenizer(_words(_THREE_DIGITS)),
    "gpt-4o": PreTokenizer(_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "qwen2": _QWEN2,
    "qwen35": PreTokenizer(_words(_ONE_DIGIT, r"\p{L}\p{M}"), nfc=True),
    "lfm2": _LLAMA3,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "refact": _STARCODER,
}

# Corrections by (name, vocabulary size). The converter picks a name by how one sample text is split, so different
# tokenizers can share one. Granite 3.3 is named `refact`, like StarCoder's family, but does not split digits.
MISNAMED = {("refact", 49_159): PreTokenizer()}
