"""What the names of GGUF files say: which are parts of one model, and which quantization that is."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ....schemas.errors import SetupError
from .faults import quoted

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^\.", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])", re.IGNORECASE
)
_MAX_LISTED = 40


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that this file belongs to, in order."""
    found = _PART.search(name)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        return [name]
    return [f"{name[: found.start(1)]}{number:05}{name[found.end(1) :]}" for number in range(1, int(found[2]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The models among these files, each given by the name of its first part."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    firsts = (_PART.sub(r"-00001-of-\2", name) for name in files if not _is_companion(name))
    return sorted(set(firsts))


def _is_companion(name: str) -> bool:
    """Whether this is a projector or an importance matrix. A model's name may say `imatrix` too, but also has a tag."""
    found = _NOT_A_MODEL.search(PurePosixPath(name).name)
    return found is not None and not ("imatrix" in found[0].lower() and tag_of(name))


def tag_of(name: str) -> str | None:
    """The quantization that ends a file's name, or else its folder's."""
    for piece in reversed(PurePosixPath(_PART.sub("", name)).parts):
        if tags := _TAG.findall(piece):
            return str(tags[-1]).upper()
    return None


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """The models that have this tag, or this file's name. A whole file wins over its own split copy."""
    models, first_part = models_among(names), part_names(wanted)[0].lower()
    found = [name for name in models if name.lower() == first_part] or [
        name for name in models if tag_of(name) == wanted.upper() or PurePosixPath(name).name.lower() == first_part
    ]
    return [name for name in found if not (_PART.search(name) and _PART.sub("", name) in found)]


def choose(repository: str, names: list[str], wanted: str) -> list[str]:
    """The parts of the one model that `wanted` names."""
    found = matching(names, wanted)
    if len(found) > 1:
        raise SetupError(f"{repository} has several files for {wanted}: {listing(found)}; name one as REPO:FILE.gguf")
    if not found:
        if not (offered := sorted({tag_of(name) or name for name in models_among(names)})):
            raise SetupError(f"{repository} has no GGUF model; leave :{wanted} out, or name a GGUF repository")
        raise SetupError(f"{repository} has no {wanted} file; it has {listing(offered)}")
    parts = part_names(found[0])
    if missing := sorted(set(parts) - set(names)):
        raise SetupError(f"{repository} lacks the part {quoted(missing[0])}")
    return parts


def listing(names: list[str]) -> str:
    shown = (name if re.fullmatch(r"[\w./-]{1,120}", name, re.ASCII) else quoted(name) for name in names[:_MAX_LISTED])
    return ", ".join(shown) + ", ..." * (len(names) > _MAX_LISTED)
