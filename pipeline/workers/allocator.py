"""Gives back to the system the memory that the work on a large body has freed."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_LARGE_BYTES = 256 * 1024
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def releasing_memory(work: Callable[[], T], body_bytes: int) -> T:
    """Parsing or tokenizing takes up to a hundred times a body's size, and glibc would keep that for each thread."""
    try:
        return work()
    finally:
        if _malloc_trim and body_bytes > _LARGE_BYTES:
            _malloc_trim(0)
