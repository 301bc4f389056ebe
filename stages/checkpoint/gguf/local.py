"""Finds a model's GGUF files on disk."""

from pathlib import Path

from ....schemas.errors import SetupError
from .faults import Fault, blaming, quoted
from .names import listing, models_among, part_names


def parts_of(file: Path) -> list[Path]:
    """The paths of all parts of a model, given any one of them."""
    parts = [file.with_name(name) for name in part_names(file.name)]
    with blaming(file):
        file.stat()
        if missing := next((part for part in parts if not part.exists()), None):
            raise Fault(f"is one of {len(parts)} parts, and {quoted(missing.name)} is not beside it")
    return parts


def model_in(folder: Path) -> list[Path]:
    """The parts of the folder's one model. Empty if it has none."""
    files = [path.name for path in folder.glob("*") if not path.is_dir()]
    if len(models := models_among(files)) > 1:
        raise SetupError(f"the folder {folder} holds several GGUF models: {listing(models)}; name one with --model")
    present = [name for model in models for name in part_names(model) if name in files]
    return parts_of(folder / present[0]) if present else []
