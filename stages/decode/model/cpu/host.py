"""How much of this machine the process may use."""

import math
import mmap
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

_CGROUP = Path("/sys/fs/cgroup")
_ARENA_BYTES = 256 * 2**20
_CACHE_LINE_BYTES = 64


def usable_cores() -> int:
    """Physical cores, within the affinity mask and a container's quota. A core's second thread adds no arithmetic."""
    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No such file, or "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def available_bytes() -> int:
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit - int(usage["anon"]))  # Cached files give way.
    return available


def reserve(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros that take memory only once written, on huge pages where possible: streaming them misses the TLB less."""
    try:
        memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError("the system refused the memory") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


class Arena:
    """Lays tensors one after another, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """Return `size` bytes that begin on a cache line."""
        padded = size + -size % _CACHE_LINE_BYTES
        if padded > len(self._free):
            self._free = reserve(max(padded, _ARENA_BYTES), torch.uint8)
        taken, self._free = self._free[:size], self._free[padded:]
        return taken
