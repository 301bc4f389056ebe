"""An NVIDIA GPU, through plain torch operators."""

import torch

from ....schemas.errors import SetupError
from .backend import Backend


class CudaBackend(Backend):
    cache_share = 0.8

    def __init__(self, index: int, dtype: torch.dtype | None) -> None:
        if index >= (count := torch.cuda.device_count()):
            raise SetupError(f"there is no device cuda:{index}: torch sees {count} GPUs; change --device")
        self.device = torch.device("cuda", index)
        has_bfloat16 = torch.cuda.get_device_capability(index) >= (8, 0)
        self.dtype = self.weight_dtype = dtype or (torch.bfloat16 if has_bfloat16 else torch.float16)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def step_tokens(self, weight_count: int) -> int:
        return 2048
