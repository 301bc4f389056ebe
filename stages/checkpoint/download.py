"""Fetches a folder in transformers' layout from the Hugging Face hub, or finds it in the cache."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ...schemas.errors import SetupError
from .model_folder import has_tokenizer, safetensors_files

log = logging.getLogger(__name__)

Role = Literal["model", "tokenizer"]

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors"]
# Subfolders hold other formats of the same weights. Only their templates are wanted, for `additional_chat_templates`.
_SKIPPED = ["*/*.json", "*/*.txt", "*/*.safetensors"]
_FIRST_FILE = {"model": "config.json", "tokenizer": "tokenizer_config.json"}


def find_folder(role: Role, name: str, *, weights: bool = False, tokenizer: bool = True) -> Path:
    """`name` is a folder or a hub name. `weights` and `tokenizer` say what a cached copy must contain to be used."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.is_file():
        raise SetupError(f"the {role} {name} is a file; name its folder with --{role}")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    usable = None
    try:
        # A complete copy on disk is used as it is: start-up needs no network, and every stage gets one revision.
        first = try_to_load_from_cache(name, _FIRST_FILE[role])
        cached = Path(first).parent if isinstance(first, str) else None
        if cached and (not tokenizer or has_tokenizer(cached)) and (not weights or safetensors_files(cached)):
            usable = cached
            if _completion_marker(cached).exists():
                return cached
        log.info("downloading %s", name)
        patterns = _SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES
        revision = cached.name if cached else _latest_commit(name, _FIRST_FILE[role])
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=_SKIPPED))
    except Exception as error:
        log.debug("the download failed", exc_info=True)
        if usable:
            log.warning("the hub did not answer for %s, so the copy on disk is taken as complete", name)
            return usable
        raise not_fetched(role, name, error) from error
    with suppress(OSError):  # The cache may be read-only.
        _completion_marker(folder).touch()
    return folder


def not_fetched(role: Role, name: str, error: Exception) -> SetupError:
    return SetupError(
        f"the {role} {name} is not a folder, and could not be fetched from the Hugging Face hub "
        f"({type(error).__name__}); check --{role}, the network, and HF_TOKEN for a gated model"
    )


def _latest_commit(name: str, file: str) -> str | None:
    """The commit that the hub serves `file` from. A mirror's index may name an older one, whose files it lacks."""
    from huggingface_hub import errors, hf_hub_download

    with suppress(errors.RemoteEntryNotFoundError):  # The caller explains what such a repository lacks.
        return Path(hf_hub_download(name, file)).parent.name
    return None


def _completion_marker(folder: Path) -> Path:
    """The file that marks a finished download. Without it, a chat template or a generation config may be missing."""
    return folder / ".headrace-complete"
