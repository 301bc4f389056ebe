"""A model's files, found on disk or on the hub. They are read without torch, which only decode has to load."""

import json
import os
import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from ...parsers.vocabulary import Vocabulary
from ...schemas.errors import SetupError
from .download import find_folder
from .model_folder import SERVED_TEMPLATES, ModelFolder, has_tokenizer, is_adapter, read_template, safetensors_files
from .tokenizer_table import build_vocabulary
from .turn_end import after_answer, end_token

if TYPE_CHECKING:
    # The GGUF reader imports numpy, so it is imported only for a GGUF model.
    from .gguf import GgufModel
    from .gguf.text import GgufText

_REPOSITORY_AND_TAG = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?):([\w./+-]+)", re.ASCII)
_MAX_YARN_FACTOR = 2**16
_UNSTATED_LENGTHS = {"gemma3_text": 131_072}  # Its releases leave this to the default in transformers.
_GGUF_HINT = "; a GGUF repository is named with its quantization, as in REPO:Q4_K_M"
_ADAPTER = (
    "is a LoRA adapter, and not a whole model; merge it into its base model with peft, as in "
    "AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(FOLDER), "
    "save the tokenizer there too, and serve that folder"
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    template_file: Path | None = None
    tokenizer_folder: Path | None = None
    """The folder that `--tokenizer` names, or was downloaded to."""
    gguf_files: tuple[Path, ...] = ()
    gguf_sizes: tuple[int, ...] = ()
    """The sizes of the whole files, if only their headers were fetched."""

    @classmethod
    def open(
        cls, model: str, *, weights: bool = False, chat_template: Path | None = None, tokenizer: str | None = None
    ) -> "Checkpoint":
        """`model` is a folder, a hub name, a GGUF file or `REPO:TAG`. Only decode needs the weights."""
        files, sizes = _find_gguf(model, weights=weights)
        if files:
            folder = files[0].parent
        else:
            folder = find_folder("model", model, weights=weights, tokenizer=not tokenizer)
            hint = _GGUF_HINT if "gguf" in model.lower() and not os.path.isdir(model) else ""
            if not (folder / "config.json").is_file():
                raise SetupError(f"the model {model} {_ADAPTER if is_adapter(folder) else f'has no config.json{hint}'}")
            if weights and not safetensors_files(folder):
                if is_adapter(folder):
                    raise SetupError(f"the model {model} {_ADAPTER}")
                raise SetupError(f"the model {model} has no complete weights in safetensors files{hint}")
        tokenizer_folder = find_folder("tokenizer", tokenizer) if tokenizer else None
        checkpoint = cls(model, folder, chat_template, tokenizer_folder, tuple(files), tuple(sizes))
        _ = checkpoint.gguf  # Parse the headers now, so that a damaged file stops start-up and not a later use.
        return checkpoint

    def as_json(self) -> str:
        """Serialize for another process on this machine, which can then open the checkpoint without the hub."""
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Checkpoint":
        given = json.loads(text)
        paths = {name: given[name] and Path(given[name]) for name in ("folder", "template_file", "tokenizer_folder")}
        files, sizes = tuple(map(Path, given["gguf_files"])), tuple(given["gguf_sizes"])
        return cls(given["name"], gguf_files=files, gguf_sizes=sizes, **paths)

    @cached_property
    def gguf(self) -> "GgufModel | None":
        if not self.gguf_files:
            return None
        from .gguf import GgufModel

        return GgufModel(self.gguf_files, self.gguf_sizes)

    @property
    def weight_files(self) -> list[Path]:
        """The GGUF parts in order, or the safetensors files. Empty where the weights are not on this machine."""
        if self.gguf_files:
            return [] if self.gguf_sizes else list(self.gguf_files)
        return safetensors_files(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        """The text model's configuration."""
        return (self.gguf or self._own).config

    @property
    def model_type(self) -> str | None:
        """That of the whole model, which may have a text model inside it."""
        return (self.gguf.config if self.gguf else self._own.whole_config).get("model_type")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        given = self._given.generation_config if self._given else {}
        # A GGUF file keeps few of these settings, so `--tokenizer` overrides it. A folder's own file is complete.
        return self.gguf.generation_config | given if self.gguf else self._own.generation_config or given

    @property
    def context_length(self) -> int | None:
        length: int | None = self.config.get("max_position_embeddings") or self.config.get("n_positions")
        length = length or _UNSTATED_LENGTHS.get(str(self.config.get("model_type")))
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters")
        if length and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
            # Makers tell their users to add YaRN to config.json, and to leave the length there as it is.
            original, factor = rope.get("original_max_position_embeddings") or length, rope.get("factor")
            if isinstance(original, int) and isinstance(factor, int | float) and 1 < factor < _MAX_YARN_FACTOR:
                return max(length, int(original * factor))
        return length

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name: `default`, and for a few models `tool_use`. Empty for a base model."""
        if self.template_file:
            return {"default": read_template(self.template_file)}
        return (self._given and self._given.chat_templates) or self._own_text.chat_templates

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and so on, which chat templates read."""
        return (self._given and self._given.special_tokens) or self._own_text.special_tokens

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Its end tokens are those that the model's files declare, and those with which its templates end a turn."""
        declared = self.declared_vocabulary
        sources = (source for name, source in self.chat_templates.items() if name in SERVED_TEMPLATES)
        tails = (after_answer(source, self.special_tokens, declared.added) for source in sources)
        found = (end_token(tail, declared.added, declared.end_tokens) for tail in tails)
        more = {token for token in found if token is not None} - declared.end_tokens
        return replace(declared, end_tokens=declared.end_tokens | more) if more else declared

    @cached_property
    def declared_vocabulary(self) -> Vocabulary:
        if self.gguf and not self._given:
            return self.gguf.text.vocabulary
        tokenizer = self.tokenizer
        size = self.config.get("vocab_size") or tokenizer.get_vocab_size()
        return build_vocabulary(tokenizer, size=size, end_tokens=self._end_tokens(tokenizer))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self._given:
            return self.gguf.text.tokenizer if self.gguf else self._own.load_tokenizer()
        tokenizer = self._given.load_tokenizer()
        if difference := self._difference(tokenizer):
            raise SetupError(f"--tokenizer does not fit the model {self.name}: {difference}")
        return tokenizer

    @cached_property
    def _own(self) -> ModelFolder:
        return ModelFolder(self.folder, f"the model {self.name}")

    @property
    def _own_text(self) -> "GgufText | ModelFolder":
        return self.gguf.text if self.gguf else self._own

    @cached_property
    def _given(self) -> ModelFolder | None:
        folder = self.tokenizer_folder
        return ModelFolder(folder, f"the tokenizer in {folder}") if folder else None

    def _difference(self, tokenizer: Tokenizer) -> str | None:
        if self.gguf and self.gguf.text.has_tokens:
            return self.gguf.text.difference(tokenizer)
        count, size = tokenizer.get_vocab_size(with_added_tokens=False), self.config.get("vocab_size")
        if size and not size // 2 < count <= size:  # Models pad their logits, but never by half.
            return f"it has {count} tokens, and the model {size}"
        if self.gguf or not has_tokenizer(self.folder):
            return None
        try:
            own = self._own.load_tokenizer()
        except SetupError:
            return None  # A broken tokenizer may be the reason why `--tokenizer` was given.
        shared = range(own.get_vocab_size(with_added_tokens=False))
        token = next((token for token in shared if own.id_to_token(token) != tokenizer.id_to_token(token)), None)
        return None if token is None else f"token {token} differs from that of the model's own tokenizer"

    def _end_tokens(self, tokenizer: Tokenizer) -> set[int]:
        # Take the union of all sources. They often disagree, and a turn never stops if its end token is missed.
        tokens: set[int] = set()
        for declared in (self.config.get("eos_token_id"), self.generation_config.get("eos_token_id")):
            tokens.update([declared] if isinstance(declared, int) else declared or ())
        text = self.special_tokens.get("eos_token")
        if text and (token := tokenizer.token_to_id(text)) is not None:
            tokens.add(token)
        if self.gguf:
            added = {each.content: token for token, each in tokenizer.get_added_tokens_decoder().items()}
            tokens |= self.gguf.text.end_tokens(added)
        if not tokens:
            raise SetupError(f"the model {self.name} names no end-of-text token; set eos_token_id in its config.json")
        return tokens


def _find_gguf(model: str, *, weights: bool) -> tuple[list[Path], list[int]]:
    """Both lists are empty where `model` names no GGUF model. What is on disk wins over the hub."""
    if "://" in model:
        raise SetupError("--model takes no URL; name a path, a hub repository, REPO:Q4_K_M or REPO:FILE.gguf")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if safetensors_files(path) or not any(path.glob("*.[gG][gG][uU][fF]")):
            return [], []
        from .gguf.parts import model_in

        return model_in(path), []
    on_hub = None if os.path.lexists(path) else _REPOSITORY_AND_TAG.fullmatch(model)
    if on_hub:
        from .gguf.hub import fetch

        return fetch(on_hub[1], on_hub[2], weights=weights)
    if os.path.lexists(path) or model.lower().endswith(".gguf"):
        from .gguf.parts import parts_of

        return parts_of(path), []
    return [], []
