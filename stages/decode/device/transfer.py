"""Copies between the host and the device that do not make the host wait for all that the device has to do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch


def upload(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def download(tensors: Sequence[torch.Tensor]) -> Callable[[], list[Any]]:
    """Start the copies. The returned function waits for them, but not for later work, and gives each as a list."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [
        torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        for tensor in tensors
    ]
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> list[Any]:
        copied.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
