"""Asks NVIDIA's driver why torch cannot use a GPU that the machine has. Importing this loads no torch."""

import ctypes
import logging

log = logging.getLogger(__name__)

_STUB_LIBRARY, _NO_DEVICE = 34, 100  # The answers of a machine that has no GPU, or hides them all.


def gpu_obstacle(torch_cuda: str | None) -> str | None:
    """Explain why torch, built for this CUDA version, finds no GPU. Returns None if the machine has none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    status = driver.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    if torch_cuda is None:
        return "this build of torch has no CUDA; install one that has"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if 0 < major < int(torch_cuda.partition(".")[0]):
        return (
            f"torch is built for CUDA {torch_cuda}, and the driver supports only {major}.{minor}; "
            f"update the driver, or install a build of torch for CUDA {major}"
        )
    if status:
        return f"the driver fails to start, with CUDA error {status}; see what nvidia-smi says"
    return 'torch fails to start CUDA; `python -c "import torch; torch.cuda.init()"` says why'


def warn_of_unused_gpu(torch_cuda: str | None) -> None:
    """Call on finding no GPU, so that `--device auto` does not take the CPU without a word."""
    if obstacle := gpu_obstacle(torch_cuda):
        log.warning("this machine has an NVIDIA GPU that cannot be used: %s", obstacle)
