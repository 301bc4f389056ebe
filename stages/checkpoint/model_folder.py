"""Reads the files that transformers saves for a model or a tokenizer, without importing transformers."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ...schemas.errors import SetupError

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ModelFolder:
    path: Path
    label: str
    """How messages name the folder: "the model NAME" or "the tokenizer NAME"."""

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

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        if (file := self.path / "chat_template.jinja").is_file():
            return {"default": read_template(file)}
        found = self.tokenizer_config.get("chat_template") or self._read_json("chat_template.json").get("chat_template")
        if isinstance(found, list):
            return {each["name"]: each["template"] for each in found}
        return {"default": found} if found else {}

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        declared = [*self._read_json("special_tokens_map.json").items(), *self.tokenizer_config.items()]
        texts = [(name, value.get("content") if isinstance(value, dict) else value) for name, value in declared]
        return {name: text for name, text in texts if name.endswith("_token") and isinstance(text, str)}

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = self._read_tokenizer()
        # Some tokenizer files keep the truncation and padding that were used in training.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _read_tokenizer(self) -> Tokenizer:
        file = self.path / "tokenizer.json"
        try:
            if not file.is_file():
                from transformers import AutoTokenizer  # Slow to import; it converts the older formats.

                converted: Tokenizer = AutoTokenizer.from_pretrained(self.path).backend_tokenizer
                return converted
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:
            log.debug("the tokenizer failed to load", exc_info=True)
            raise SetupError(f"{self.label} has no usable tokenizer.json") from error
        # Some checkpoints list further added tokens in the tokenizer's configuration alone.
        listed = self.tokenizer_config.get("added_tokens_decoder", {})
        for token in sorted(listed, key=int):
            if tokenizer.token_to_id(listed[token]["content"]) is None:
                tokenizer.add_tokens([AddedToken(**listed[token])])
        return tokenizer

    def _read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            fields = json.loads(file.read_bytes()) if file.is_file() else {}
        except (OSError, ValueError):
            fields = None
        if not isinstance(fields, dict):
            raise SetupError(f"{name} of {self.label} is not a readable JSON object")
        return fields


def read_template(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise SetupError(f"the chat template {file} is not a readable UTF-8 file") from None


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file()


def safetensors_files(folder: Path) -> list[Path]:
    """The folder's weight files. Empty if any of them is missing."""
    index, names = folder / "model.safetensors.index.json", ["model.safetensors"]
    try:
        if index.is_file():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        files = [folder / name for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    return files if all(file.is_file() for file in files) else []
