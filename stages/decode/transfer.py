"""Host to device copies that do not make the host wait for the device."""

import numpy as np
import numpy.typing as npt
import torch


def upload(values: npt.ArrayLike, dtype: npt.DTypeLike, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
