"""A model's files, found on disk or on the hub, and read without torch so that light stages stay light."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ..parsers.vocabulary import Vocabulary
from ..schemas.errors import SetupError
from .tokenizer_table import build_vocabulary

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors"]
_SKIPPED = ["*/*"]  # Subfolders hold other formats of the same weights.


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    template_file: Path | None = None

    @classmethod
    def open(cls, model: str, *, weights: bool = False, chat_template: Path | None = None) -> "Checkpoint":
        """`model` is a folder or a hub name. Only decode needs the weights."""
        folder = Path(model).expanduser()
        if not folder.is_dir():
            folder = _download(model, weights=weights)
        if not (folder / "config.json").is_file():
            raise SetupError(f"the model {model} has no config.json")
        if weights and not _has_weights(folder):
            raise SetupError(f"the model {model} has no complete weights in safetensors files")
        return cls(model, folder, chat_template)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The text model's configuration."""
        whole = self._read_json("config.json")
        return whole | {name: value for name, value in (whole.get("text_config") or {}).items() if value is not None}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._read_json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._read_json("tokenizer_config.json")

    @property
    def context_length(self) -> int | None:
        return self.config.get("max_position_embeddings") or self.config.get("n_positions")

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name: `default`, and for a few models `tool_use`. Empty for a base model."""
        file = self.template_file or self.folder / "chat_template.jinja"
        if self.template_file or file.is_file():
            try:
                return {"default": file.read_text(encoding="utf-8-sig")}
            except (OSError, UnicodeError):
                raise SetupError(f"the chat template {file} is not a readable UTF-8 file") from None
        found = self.tokenizer_config.get("chat_template") or self._read_json("chat_template.json").get("chat_template")
        if isinstance(found, list):
            return {each["name"]: each["template"] for each in found}
        return {"default": found} if found else {}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer
        size = self.config.get("vocab_size") or tokenizer.get_vocab_size()
        return build_vocabulary(tokenizer, size=size, end_tokens=self._end_tokens(tokenizer))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._load_tokenizer()
        # Some files keep the settings of the training run.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which chat templates read."""
        declared = [*self._read_json("special_tokens_map.json").items(), *self.tokenizer_config.items()]
        texts = [(name, value.get("content") if isinstance(value, dict) else value) for name, value in declared]
        return {name: text for name, text in texts if name.endswith("_token") and isinstance(text, str)}

    def _end_tokens(self, tokenizer: Tokenizer) -> set[int]:
        # The three sources often disagree, and a turn that misses its end token never stops: take them all.
        tokens: set[int] = set()
        for declared in (self.config.get("eos_token_id"), self.generation_config.get("eos_token_id")):
            tokens.update([declared] if isinstance(declared, int) else declared or ())
        text = self.special_tokens.get("eos_token")
        if text and (token := tokenizer.token_to_id(text)) is not None:
            tokens.add(token)
        if not tokens:
            raise SetupError(f"the model {self.name} names no end-of-text token; set eos_token_id in its config.json")
        return tokens

    def _load_tokenizer(self) -> Tokenizer:
        file = self.folder / "tokenizer.json"
        try:
            if not file.is_file():
                from transformers import AutoTokenizer  # Slow to import; it converts the older formats.

                converted: Tokenizer = AutoTokenizer.from_pretrained(self.folder).backend_tokenizer
                return converted
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:
            log.debug("the tokenizer failed to load", exc_info=True)
            raise SetupError(f"the model {self.name} has no usable tokenizer.json") from error
        # Some checkpoints list further added tokens in the tokenizer's configuration alone.
        listed = self.tokenizer_config.get("added_tokens_decoder", {})
        for token in sorted(listed, key=int):
            if tokenizer.token_to_id(listed[token]["content"]) is None:
                tokenizer.add_tokens([AddedToken(**listed[token])])
        return tokenizer

    def _read_json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        try:
            fields = json.loads(file.read_bytes()) if file.is_file() else {}
        except (OSError, ValueError):
            fields = None
        if not isinstance(fields, dict):
            raise SetupError(f"{name} of the model {self.name} is not a readable JSON object")
        return fields


def _download(model: str, *, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    usable = None
    try:
        # A complete copy on disk is used as it is: start-up needs no network, and every stage gets one revision.
        config = try_to_load_from_cache(model, "config.json")
        cached = Path(config).parent if isinstance(config, str) else None
        if cached and _has_tokenizer(cached) and (not weights or _has_weights(cached)):
            usable = cached
            if _receipt(cached).exists():
                return cached
        log.info("downloading %s", model)
        patterns = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
        revision = cached.name if cached else None
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, ignore_patterns=_SKIPPED))
    except Exception as error:
        log.debug("the download failed", exc_info=True)
        if usable:
            log.warning("the hub did not answer for %s, so the copy on disk is taken as complete", model)
            return usable
        raise SetupError(
            f"the model {model} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}); check --model, the network, and HF_TOKEN for a gated model"
        ) from error
    with suppress(OSError):  # The cache may be read-only.
        _receipt(folder).touch()
    return folder


def _receipt(folder: Path) -> Path:
    """Says that a download finished. Until then, a chat template or a generation config may be on its way."""
    return folder / ".headrace-complete"


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file()


def _has_weights(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return (folder / "model.safetensors").is_file()
    try:
        return all((folder / shard).is_file() for shard in set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError):
        return False
