"""Rebuilds the tokenizer that a file was converted from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ..tokenizer_table import SPACE
from .architectures import Architecture
from .faults import Fault, damaged, quoted, unsupported
from .metadata import Metadata
from .pre_tokenizers import MISNAMED, PRE_TOKENIZERS, PreTokenizer
from .tokens import TokenList

# Finding a piece's merges takes time that grows with the square of its length. Real pieces are far shorter.
_MAX_PIECE_CHARS = 256
_PREPEND_SCHEMES = ("always", "first", "never")


def needs_original(reason: str) -> Fault:
    return unsupported(f"{reason}; pass --tokenizer with the original model's folder or hub name")


@dataclass(frozen=True)
class TokenizerSettings:
    """A tokenizer's settings: everything except its tokens and merges."""

    pre: PreTokenizer | None
    """None for SentencePiece."""
    prefix_scheme: str | None
    """When a space goes before the text: as the Metaspace step has it, or `legacy` for after every added token."""
    bos: int | None
    eos: int | None
    """`bos` and `eos` are the tokens to add to a raw prompt, if any."""
    strips_after_markers: bool
    lists_merges: bool


def read_settings(keys: Metadata, architecture: Architecture, size: int) -> TokenizerSettings:
    """`keys` are those under `tokenizer.ggml`."""
    kind, pre, scheme = keys.text("model", "none"), None, None
    if kind == "gpt2":
        pre = _pre_tokenizer(keys, size)
    elif kind == "llama":
        scheme = _prefix_scheme(keys)
    elif kind != "gemma4":
        raise needs_original(f"its tokenizer is of the kind {quoted(kind)}")

    def added(name: str, default: bool) -> int | None:
        key = f"{name}_token_id"
        return (
            keys.integer(key, least=0, most=size - 1)
            if keys.flag(f"add_{name}_token", default and key in keys)
            else None
        )

    strips = pre is None and architecture.model_type == "phi3"
    bos, eos = added("bos", pre is None or pre.adds_bos), added("eos", False)
    return TokenizerSettings(pre, scheme, bos, eos, strips, lists_merges=kind != "llama")


def _pre_tokenizer(keys: Metadata, size: int) -> PreTokenizer:
    if (name := keys.text("pre", "default")) not in PRE_TOKENIZERS:
        raise needs_original(f"its pre-tokenizer {quoted(name)} is unknown")
    if keys.flag("normalizer.lowercase", False) or keys.flag("add_space_prefix", False):
        raise needs_original("its tokenizer rewrites the text")
    return MISNAMED.get((name, size), PRE_TOKENIZERS[name])


def _prefix_scheme(keys: Metadata) -> str | None:
    if not keys.flag("add_space_prefix", True):
        return None
    scheme = keys.text("metaspace.prepend_scheme", "legacy")
    if scheme not in (*_PREPEND_SCHEMES, "legacy"):
        raise needs_original(f"it has the prepend scheme {quoted(scheme)}")
    return None if scheme == "never" else scheme


def build_tokenizer(keys: Metadata, tokens: TokenList, settings: TokenizerSettings) -> Tokenizer:
    tokenizer = _byte_level(keys, tokens, settings.pre) if settings.pre else _sentencepiece(keys, tokens, settings)
    tokenizer.add_tokens([_added_token(text, token, tokens, settings) for text, token in tokens.added().items()])
    ends = {name: token for name, token in (("bos", settings.bos), ("eos", settings.eos)) if token is not None}
    if ends:
        template = [part for part in ("bos", "$A", "eos") if part in ends or part == "$A"]
        # The template uses our own names, because its syntax would misread a token that contains a space or a colon.
        named = [{"id": name, "ids": [token], "tokens": [tokens.texts[token]]} for name, token in ends.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=named)
    return tokenizer


def _added_token(text: str, token: int, tokens: TokenList, settings: TokenizerSettings) -> AddedToken:
    control = tokens.is_control(token)
    # Gemma's runs of spaces match only once the spaces have been replaced. A legacy prefix would spoil that.
    is_spaces = SPACE in text and not control and tokens.sentencepiece and settings.prefix_scheme is None
    strips = settings.strips_after_markers and text not in ("<unk>", "<s>", "<|endoftext|>")
    return AddedToken(text, special=control, normalized=is_spaces, rstrip=strips)


def listed_merges(keys: Metadata, tokens: TokenList) -> Iterator[tuple[str, str]]:
    """The file's merges. They are checked here, because the library's error would print the file's text unescaped."""
    known = {text: text for text in tokens.ids()}
    for merge in keys.texts("merges"):
        left, _, right = merge.partition(" ")
        if left not in known or right not in known or left + right not in known:
            raise damaged(f"its merge {quoted(merge)} is not of two tokens into a third")
        yield known[left], known[right]  # Reusing the vocabulary's strings saves memory.


def _byte_level(keys: Metadata, tokens: TokenList, pre: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(tokens.ids(), list(listed_merges(keys, tokens)), ignore_merges=pre.ignore_merges))
    if keys.flag("normalizer.nfc", pre.nfc):
        tokenizer.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = (
        [pre_tokenizers.Digits(individual_digits=True)] if pre.lone_digits else []
    )
    if pre.pattern:
        steps.append(pre_tokenizers.Split(Regex(pre.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: Metadata, tokens: TokenList, settings: TokenizerSettings) -> Tokenizer:
    scheme = settings.prefix_scheme
    unknown = tokens.texts[tokens.kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in tokens.kinds else None
    if settings.lists_merges:
        merges = list(listed_merges(keys, tokens))
    else:
        merges = _merges_by_score(tokens, keys.numbers("scores", len(tokens.texts), whole=False))
    tokenizer = Tokenizer(models.BPE(tokens.ids(), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    if scheme in _PREPEND_SCHEMES:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    else:
        prefix = [normalizers.Prepend(SPACE)] if scheme else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if scheme else steps)
    return tokenizer


def _merges_by_score(tokens: TokenList, scores: tuple[float, ...]) -> list[tuple[str, str]]:
    """Derive BPE merges. SentencePiece stores none: it joins the two neighbours that form the best-scoring piece."""
    if any(map(math.isnan, scores)):
        raise damaged("a token's score is not a number")
    mergeable = (TokenType.NORMAL, TokenType.USER_DEFINED)
    pieces = {text: token for token, text in enumerate(tokens.texts) if tokens.kinds[token] in mergeable}
    # A file made from tokenizer.json has one score for all, and its ids are in the order of the merges.
    scored = len({scores[token] for token, kind in enumerate(tokens.kinds) if kind == TokenType.NORMAL}) > 1
    ranked = [
        (-scores[token] if scored else token, -cut, -len(text), text)
        for text, token in pieces.items()
        if len(text) <= _MAX_PIECE_CHARS
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    ]
    # Among equals the longest left side goes first, so that a run of spaces grows from its left end.
    return [(text[:-cut], text[-cut:]) for _, cut, _, text in sorted(ranked)]
