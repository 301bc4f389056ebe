"""Shares one machine among the data ranks that run on it. Importing this loads no torch."""

import ctypes
import subprocess
import sys
from typing import Any

from ....schemas.errors import SetupError
from .driver import warn_of_unused_gpu

CPU_MEMORY_SHARE = 0.25
"""How much of the free memory a machine's KV pools take together, by default."""


def share_machine(device: str, ranks: int, tensor_size: int, memory_share: float | None) -> list[dict[str, Any]]:
    """The settings that give each rank GPUs of its own, or its part of the memory."""
    if ranks == 1:
        return [{}]
    present = 0 if device == "cpu" else count_gpus()
    if not present and not device.startswith("cuda"):
        return [{"device": "cpu", "gpu_memory_utilization": (memory_share or CPU_MEMORY_SHARE) / ranks}] * ranks
    first, needed = int(device.partition(":")[2] or 0), ranks * tensor_size
    if first + needed > present:
        raise SetupError(
            f"--data-parallel-size {ranks} with --tensor-parallel-size {tensor_size} needs {needed} GPUs from "
            f"cuda:{first} on, but torch sees {present}; lower them, or set --device cpu"
        )
    return [{"device": f"cuda:{first + rank * tensor_size}"} for rank in range(ranks)]


def count_gpus() -> int:
    """Count the GPUs as torch does. Importing torch is slow and large, so a child does it, and only with a driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    question = "import torch; print(torch.version.cuda, torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True, check=False)
    if answer.returncode:
        raise SetupError("torch failed while counting this machine's GPUs; check its installation, or set --device cpu")
    *_, torch_cuda, count = answer.stdout.split()
    if count == "0":
        warn_of_unused_gpu(None if torch_cuda == "None" else torch_cuda)
    return int(count)
