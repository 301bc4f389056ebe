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
from contextlib import suppress
from pathlib import Path

import torch

log = logging.getLogger(__name__)

INSTRUCTION_FLAGS = {"AVX512": ("-mavx512f", "-mfma", "-mf16c"), "AVX2": ("-mavx2", "-mfma", "-mf16c")}

_SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-shared", "-pthread")
_COMPILE_TIMEOUT_S = 120


class KernelsUnavailableError(Exception):
    """The message says why, in words for the operator."""


def instruction_flags() -> Sequence[str]:
    """Named sets, not `-march=native`: a cache in an image or a shared home folder may meet another CPU."""
    if platform.machine() in ("arm64", "aarch64"):
        return ()
    if flags := INSTRUCTION_FLAGS.get(torch.backends.cpu.get_cpu_capability()):
        return flags
    raise KernelsUnavailableError("this CPU has neither AVX2 nor NEON")


def load_library(instructions: Sequence[str]) -> ctypes.CDLL:
    flags = [*_FLAGS, *instructions]
    digest = hashlib.sha256(repr([platform.system(), platform.machine(), platform.libc_ver(), flags]).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    stem = f"kernels-{digest.hexdigest()[:20]}"
    with suppress(OSError, RuntimeError):  # No home folder, a read-only one, or one that allows no programs.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headrace")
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
    """With a checksum, because loading a truncated library kills the process instead of raising."""
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:12]}.so"


def _compile(flags: Sequence[str], library: Path) -> Path:
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
    except ValueError as error:
        raise KernelsUnavailableError("CC is not a valid command") from error
    command = [*compiler, *flags, *map(str, sorted(_SOURCES.glob("*.c"))), "-lm", "-o", str(library)]
    log.info("compiling the CPU kernels")
    try:
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPILE_TIMEOUT_S)
    except OSError as error:
        raise KernelsUnavailableError("there is no C compiler; install gcc or clang, or set CC") from error
    except subprocess.SubprocessError as error:
        log.debug("the compiler said: %r", getattr(error, "stderr", None))
        raise KernelsUnavailableError("the C compiler failed on them") from error
    return library
