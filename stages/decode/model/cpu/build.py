"""Compiles the C kernels on first use, into a cache of the user's, so that the package itself stays pure Python."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from .host import usable_cores
from .instructions import InstructionSet

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-pthread")
_COMPILE_TIMEOUT_S = 120


class KernelsUnavailableError(Exception):
    """The kernels cannot be built or loaded. The message tells the operator why."""


def cache_folder() -> Path:
    """Raises RuntimeError if the user has no home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headrace")


def load_library(instructions: InstructionSet) -> ctypes.CDLL:
    flags = [*_FLAGS, *instructions.flags, *(f"-D{macro}" for macro in instructions.macros)]
    if torch.cpu.get_capabilities().get("sse4a"):  # Only AMD's CPUs have SSE4a. The macro changes how they prefetch.
        flags.append("-DON_AMD")
    digest = hashlib.sha256(repr([platform.system(), platform.machine(), platform.libc_ver(), flags]).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    stem = f"kernels-{digest.hexdigest()[:20]}"
    with suppress(OSError, RuntimeError):  # No home folder, a read-only one, or one that allows no programs.
        cache = cache_folder()
        for cached in cache.glob(f"{stem}-*.so"):
            with suppress(OSError):
                if cached.name == _name(stem, cached):
                    return ctypes.CDLL(str(cached))
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = _compile(flags, Path(folder, f"{stem}.so"))
            cached = built.replace(cache / _name(stem, built))  # Whole or absent, for a stage that starts beside us.
        return ctypes.CDLL(str(cached))
    try:
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.CDLL(str(_compile(flags, Path(folder, f"{stem}.so"))))
    except OSError as error:
        raise KernelsUnavailableError("there is no folder to build them in; set XDG_CACHE_HOME") from error


def _name(stem: str, library: Path) -> str:
    """The library has a checksum, because loading a truncated one kills the process instead of raising."""
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:12]}.so"


def _compile(flags: Sequence[str], library: Path) -> Path:
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
    except ValueError as error:
        raise KernelsUnavailableError("CC is not a valid command") from error

    def run(output: Path, *arguments: object) -> Path:
        command = [*compiler, *flags, *map(str, arguments), "-o", str(output)]
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPILE_TIMEOUT_S)
        return output

    log.info("compiling the CPU kernels")
    try:
        with ThreadPoolExecutor(usable_cores()) as compilers:
            sources = sorted(_SOURCES.glob("*.c"))
            objects = list(compilers.map(lambda each: run(library.with_name(f"{each.stem}.o"), "-c", each), sources))
        run(library, "-shared", *objects, "-lm")
    except OSError as error:
        raise KernelsUnavailableError("there is no C compiler; install gcc or clang, or set CC") from error
    except subprocess.SubprocessError as error:
        log.debug("the compiler said: %r", getattr(error, "stderr", None))
        raise KernelsUnavailableError("the C compiler failed on them") from error
    return library
