"""Keeps packed weights in a file that is mapped, so that later starts are quick and workers share one copy.

A file is made under a lock and renamed once it is whole. It is never written again, so a worker that has mapped it is
safe from one that replaces or removes it. A link beside it points to the model, and it is removed once that is gone.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from .bindings import round_up

log = logging.getLogger(__name__)

VERSION = 1
"""Raise this version when the file's layout, the panels' layout or the quantizer changes."""

_MAGIC = b"headrace"
_TRAILER = struct.Struct("<8sII")  # The magic, the version, and the CRC-32 of all before it.
_ALIGNMENT = 64
_SPARE_DISK_BYTES = 512 * 2**20  # The cache never takes the last of a disk that the broker may share.
_WRITE_BYTES = 4 * 2**20


def cache_path(folder: Path, slot: object, content: object) -> Path:
    """`slot` names a model and its options. A file with new `content` replaces the older files of its slot."""
    slot_name, content_name = (hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in (slot, content))
    return folder / f"{slot_name}-{content_name}.v{VERSION}"


def load_or_make(path: Path, model: Path, sizes: Sequence[int], make: Callable[[], Iterable[Tensor]]) -> list[Tensor]:
    """Map read-only tensors of these sizes. If the file is missing, `make` yields them first. Raises OSError."""
    starts = [0, *accumulate(round_up(size, _ALIGNMENT) for size in sizes)]
    if (memory := _map(path, starts[-1])) is None:
        slot = path.name.partition("-")[0]
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path.with_name(f"{slot}.lock"), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (memory := _map(path, starts[-1])) is None:
                _make_room(path.parent, slot, model)
                _write(path, starts[-1], make())
                memory = _map(path, starts[-1])
    if memory is None:
        raise OSError("what was written could not be read back")
    with warnings.catch_warnings(action="ignore"):  # torch warns that the memory is read-only.
        whole = torch.frombuffer(memory, dtype=torch.uint8)
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _make_room(folder: Path, slot: str, model: Path) -> None:
    """Removes this slot's outdated files, and those of models that no longer exist."""
    orphans = [link.stem for link in folder.glob("*.model") if not os.path.exists(link)]
    for each in (slot, *orphans):
        for file in [*folder.glob(f"{each}-*"), folder / f"{each}.model"]:
            file.unlink(missing_ok=True)
    for each in set(orphans) - {slot}:
        (folder / f"{each}.lock").unlink(missing_ok=True)
    with suppress(OSError):  # Where links cannot be made, the file stays until the user removes it.
        (folder / f"{slot}.model").symlink_to(model)


def _map(path: Path, size: int) -> mmap.mmap | None:
    """Map the file, or return None if it is missing or damaged. The checksum also brings it into memory."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size != size + _TRAILER.size:
                return None
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        return None
    with suppress(OSError, AttributeError):  # Huge pages miss the TLB less, where the system has them for files.
        memory.madvise(mmap.MADV_HUGEPAGE)
    if _TRAILER.unpack(memory[size:]) == (_MAGIC, VERSION, zlib.crc32(memoryview(memory)[:size])):
        return memory
    log.warning("the packed weights in %s are damaged, and are made again", path)
    return None


def _write(path: Path, size: int, parts: Iterable[Tensor]) -> None:
    if shutil.disk_usage(path.parent).free < size + _SPARE_DISK_BYTES:
        raise OSError(f"its disk lacks room for {size / 1e9:.1f} GB")
    partial, checksum, pending = path.with_suffix(".partial"), 0, bytearray()
    try:
        with open(partial, "wb") as file:
            for part in parts:
                pending += part.numpy().data
                pending += bytes(-len(part) % _ALIGNMENT)
                # Linux gives a file huge pages only where it is written in large, aligned pieces.
                whole = len(pending) - len(pending) % _WRITE_BYTES
                checksum = zlib.crc32(memoryview(pending)[:whole], checksum)
                file.write(memoryview(pending)[:whole])
                del pending[:whole]
            file.write(pending + _TRAILER.pack(_MAGIC, VERSION, zlib.crc32(pending, checksum)))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
