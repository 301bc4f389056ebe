"""Turns a Hugging Face tokenizer into a `Vocabulary`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from tokenizers import Tokenizer

from ...parsers.vocabulary import Vocabulary
from ...schemas.errors import SetupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE = "▁"
_SHORT_TEXT_CHARS = 2048


def token_ids(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """A long text is encoded as a batch, because only that lets other threads run meanwhile."""
    if len(text) <= _SHORT_TEXT_CHARS:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
    else:
        ids = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def build_vocabulary(tokenizer: Tokenizer, *, size: int, end_tokens: Iterable[int]) -> Vocabulary:
    """`size` is the width of the model's logits, which may be padded beyond the tokenizer's ids."""
    spec = json.loads(tokenizer.to_str())
    to_bytes = _piece_reader(spec)
    pieces = [b""] * size
    for text, token in tokenizer.get_vocab(with_added_tokens=False).items():
        if token < size:
            pieces[token] = to_bytes(text)
    added = [each for each in spec["added_tokens"] if each["id"] < size]
    for each in added:
        # Gemma lists its runs of spaces among the added tokens, written as any other piece.
        is_piece = to_bytes is sentencepiece_bytes and not each["special"]
        pieces[each["id"]] = to_bytes(each["content"]) if is_piece else each["content"].encode()
    adds_prefix_space = _remove_prefix_space(spec)
    plain = Tokenizer.from_str(json.dumps(spec)) if adds_prefix_space else tokenizer
    return Vocabulary(
        pieces=tuple(pieces),
        added={each["content"]: each["id"] for each in added},
        control=frozenset(each["id"] for each in added if each["special"]),
        end_tokens=frozenset(token for token in end_tokens if 0 <= token < size),
        encode=lambda text: token_ids(plain, text),
        adds_prefix_space=adds_prefix_space,
    )


def _piece_reader(spec: dict[str, Any]) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in _steps(spec["decoder"])}
    if "ByteLevel" in kinds:
        return byte_level_bytes
    if kinds & {"Metaspace", "ByteFallback", "Replace"}:
        return sentencepiece_bytes
    named = ", ".join(sorted(kinds)) or "missing"
    raise SetupError(f"the tokenizer's decoder is {named}; only byte-level and SentencePiece tokenizers are served")


def byte_level_bytes(text: str) -> bytes:
    alphabet = _byte_level_alphabet()
    return b"".join([alphabet.get(char) or char.encode() for char in text])


def sentencepiece_bytes(text: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(byte[1])
    return text.replace(SPACE, " ").encode()


@cache
def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others as the code points from 256 up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): bytes([byte]) for byte in printable} | {
        chr(256 + index): bytes([byte]) for index, byte in enumerate(others)
    }


def _remove_prefix_space(spec: dict[str, Any]) -> bool:
    """Stop the tokenizer from adding a leading space, and say whether it did."""
    found = False
    for step in (*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])):
        if step["type"] == "Prepend":
            found, step["prepend"] = True, ""
        elif step["type"] == "Metaspace" and step.get("prepend_scheme") != "never":
            found, step["prepend_scheme"] = True, "never"
        elif step["type"] == "ByteLevel" and step.get("add_prefix_space"):
            found, step["add_prefix_space"] = True, False
    return found


def _steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if component is None:
        return
    if component["type"] != "Sequence":
        yield component
    for name in ("decoders", "normalizers", "pretokenizers"):
        for inner in component.get(name, ()):
            yield from _steps(inner)
