"""Records work as CUDA graphs that share one pool of memory."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class GraphRecorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # A capture that fails does not restore the current stream. This block does.
        with torch.cuda.stream(self._stream):
            work()  # Compiles kernels and gives cuBLAS its workspace, neither of which a capture allows.
            with forbid_waits():  # A wait is a clean error here, but spoils a capture half way.
                work()
            with (
                _no_collection(),
                torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
            ):
                result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Finalizing an old graph or a Triton kernel spoils a capture, and torch does not guard against it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def forbid_waits() -> Iterator[None]:
    """Makes torch raise where an operator would have the host wait for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
