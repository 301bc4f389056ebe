"""Runs the CUDA backend on a GPU if there is one, and otherwise on the CPU under Triton's interpreter."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, wraps
from unittest import mock

import torch

from headrace.stages.decode.model.cuda.backend import CudaBackend, create_cuda_backend
from headrace.stages.decode.model.cuda.tiling import Processors

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
SMALL_GPU = Processors(1, 99 * 2**10)  # The least shared memory since Ampere.


class UncapturedBackend(CudaBackend):
    """Everything but CUDA itself: a replay runs the recorded work again, on the same buffers."""

    def __init__(self, dtype, options):
        super().__init__(torch.device("cpu"), dtype, options, SMALL_GPU)
        quicken_interpreter()

    def _triton_cache(self, *arguments, **options):
        cache = super()._triton_cache(*arguments, **options)
        cache._programs = 1  # The interpreter runs one at a time, so splitting a context only slows it.
        return cache

    def free_bytes(self):
        return 2**26

    def recorder(self):
        return lambda work: work

    def wait(self):
        pass


def cuda_backend(dtype, options):
    return create_cuda_backend(0, dtype, options) if HAS_GPU else UncapturedBackend(dtype, options)


def with_triton(*, interpreted):
    """Triton chooses its mode on import, so a test that needs the other mode runs in a child, with its arguments."""

    def decorate(test):
        @wraps(test)
        def run(**arguments):
            if interpreted == (os.environ.get("TRITON_INTERPRET") == "1"):
                quicken_interpreter()
                return test(**arguments)
            return _child(interpreted).submit(_call, test.__code__.co_filename, test.__name__, arguments).result()

        return run

    return decorate


runs_kernels = with_triton(interpreted=not HAS_GPU)


@cache
def quicken_interpreter():
    """It swaps in its own language at every call of a helper such as `tl.sum`. Once in a launch is enough."""
    from triton.runtime import interpreter

    # Checks for overflow take most of the time of integer arithmetic, and only debug mode acts on them.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    swap, launch, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        if function.__module__ in swapped:
            return None
        swapped.add(function.__module__)
        return swap(function)

    def launch_afresh(*arguments, **options):
        swapped.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = swap_once, launch_afresh
    _mend_loop_bounds(interpreter)


def _mend_loop_bounds(interpreter):
    """Triton 3.6 reads a loop's bound with `int()` of an array, which numpy refuses since 2.4."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


@cache
def _child(interpreted):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpreted)), OMP_NUM_THREADS="1"):
        pool.submit(int).result()
    return pool


def _call(file, name, arguments):
    spec = importlib.util.spec_from_file_location("test_module", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    getattr(module, name)(**arguments)
