"""The files of one model: finds them on disk, opens each, and checks that together they are whole."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ....schemas.errors import SetupError
from .faults import Fault, blaming, cut_short, damaged, quoted, unsupported
from .header import Header, parse_header
from .metadata import Metadata
from .names import listing, models_among, part_names


@dataclass(frozen=True)
class Part:
    path: Path
    header: Header

    @classmethod
    def open(cls, path: Path, size: int | None = None) -> "Part":
        """If `size` is given, `path` contains only the header of a file of that size."""
        with blaming(path):
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
                raise unsupported("it is not a regular file")
            with path.open("rb", buffering=0) as file:
                return cls(path, parse_header(file.read, size or os.fstat(file.fileno()).st_size))

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.header.fields, self.read)

    def read(self, start: int, stop: int) -> bytes:
        buffer = bytearray(stop - start)
        self.read_into(memoryview(buffer), start)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, start: int) -> None:
        with blaming(self.path), self.path.open("rb") as file:
            file.seek(start)
            if file.readinto(buffer) != len(buffer):
                raise cut_short("it shrank while it was read")


def parts_of(file: Path) -> list[Path]:
    """The paths of all parts of a model, given any one of them."""
    if os.path.islink(file) and part_names(file.name) == [file.name]:
        target = file.parent / file.readlink()
        if len(part_names(target.name)) > 1:  # The other parts lie beside the link's target.
            file = target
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


def check_split(parts: Sequence[Part]) -> None:
    """Check that the `split` keys of the parts agree with the file names by which the parts were found."""
    tensor_count = sum(len(part.header.entries) for part in parts)
    for number, part in enumerate(parts):
        with blaming(part.path):
            split = part.metadata.under("split")
            place, count = split.integer("no", 0, least=0), split.integer("count", 1, least=0) or 1
            if (place, count) != (number, len(parts)):
                raise unsupported(
                    f"it is part {place + 1} of {count}, but is named as part {number + 1} of {len(parts)}; "
                    "parts must keep their names, as in NAME-00001-of-00002.gguf"
                )
            if (claimed := split.integer("tensors.count", tensor_count, least=0)) != tensor_count:
                raise damaged(f"its model has {claimed} tensors, but the parts hold {tensor_count}")
