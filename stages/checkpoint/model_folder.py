"""Reads the files that transformers saves for a model or a tokenizer, without importing transformers."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from tokenizers import AddedToken, Tokenizer

from ...schemas.errors import SetupError

log = logging.getLogger(__name__)

SERVED_TEMPLATES = ("default", "tool_use")


class _KnownFields(BaseModel, extra="allow"):
    """The fields that Headrace itself reads from a model's JSON files, so that a wrong type is refused by name."""

    vocab_size: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    eos_token_id: int | list[int] | None = None
    chat_template: str | list[dict[str, str]] | None = None
    text_config: "_KnownFields | None" = None


@dataclass(frozen=True, eq=False)
class ModelFolder:
    path: Path
    label: str
    """How messages name the folder: "the model NAME" or "the tokenizer NAME"."""

    @cached_property
    def whole_config(self) -> dict[str, Any]:
        return self._read_json("config.json")

    @cached_property
    def config(self) -> dict[str, Any]:
        """The text model's configuration."""
        whole = self.whole_config
        return whole | {name: value for name, value in (whole.get("text_config") or {}).items() if value is not None}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._read_json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._read_json("tokenizer_config.json")

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        files = [self.path / "additional_chat_templates" / f"{name}.jinja" for name in SERVED_TEMPLATES]
        more = {file.stem: _read_text(file, f"{file.name} of {self.label}") for file in files if file.is_file()}
        return self._main_templates() | more

    def _main_templates(self) -> dict[str, str]:
        if (file := self.path / "chat_template.jinja").is_file():
            return {"default": _read_text(file, f"{file.name} of {self.label}")}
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
        text = _read_text(file, f"{file.name} of {self.label}") if file.is_file() else None
        try:
            if text is None:
                from transformers import AutoTokenizer  # Slow to import; it converts the older formats.

                converted: Tokenizer = AutoTokenizer.from_pretrained(self.path).backend_tokenizer
                return converted
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:
            log.debug("the tokenizer failed to load", exc_info=True)
            cause = "" if text is None else f": {str(error)!a:.200}"
            raise SetupError(f"{self.label} has no usable tokenizer.json{cause}") from error
        # Some checkpoints list further added tokens in the tokenizer's configuration alone.
        listed = self.tokenizer_config.get("added_tokens_decoder", {})
        for token in sorted(listed, key=int):
            if tokenizer.token_to_id(listed[token]["content"]) is None:
                tokenizer.add_tokens([AddedToken(**listed[token])])
        return tokenizer

    def _read_json(self, name: str) -> dict[str, Any]:
        file, label = self.path / name, f"{name} of {self.label}"
        # transformers reads config.json too, and rejects a byte-order mark there without saying why.
        text = _read_text(file, label, "utf-8" if name == "config.json" else "utf-8-sig") if file.is_file() else "{}"
        try:
            return _KnownFields.model_validate(json.loads(text)).model_dump(exclude_unset=True)
        except ValidationError as error:
            place = ".".join(str(step) for step in error.errors()[0]["loc"] if step in _KnownFields.model_fields)
            raise SetupError(f"{label} has the wrong type of value at {place or 'the top level'}") from None
        except ValueError as error:
            raise SetupError(f"{label} is not JSON: {error}") from None


def read_template(file: Path) -> str:
    """Read the file that `--chat-template` names. Most text is valid Jinja, so a wrong file must be caught here."""
    source = _read_text(file, f"the chat template {file}")
    if "messages" not in source or file.suffix.lower() == ".json":
        raise SetupError(f"the chat template {file} is not a Jinja template that reads `messages`")
    return source


def _read_text(file: Path, label: str, encoding: str = "utf-8-sig") -> str:
    try:
        text = file.read_text(encoding)
    except (OSError, UnicodeError):
        raise SetupError(f"{label} is not a readable UTF-8 file") from None
    if text.startswith("version https://git-lfs"):
        raise SetupError(f"{label} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return text


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file()


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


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
