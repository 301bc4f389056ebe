"""One exception for every way in which a device says that it is full."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only torch's GPU allocator has a type of its own. These are the CPU allocator's, the driver's and cuBLAS's words.
_SIGNS = ("DefaultCPUAllocator", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise `MemoryError` when any device runs out."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS):
            raise MemoryError("the device is out of memory") from error
        raise
