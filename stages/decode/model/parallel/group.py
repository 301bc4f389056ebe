"""The ranks that share one model, joined by torch.distributed: NCCL on GPUs, gloo on CPUs."""

import os
import sys
from datetime import timedelta

import torch
from torch import Tensor, distributed

# Ranks may be this far apart while they read weights. Once they serve, the leader's own limit is much shorter.
_TIMEOUT = timedelta(minutes=30)


class Group:
    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self._device = rank, size, device

    def join(self, meeting_file: str) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"  # It polls the meeting file, which goes once all have loaded.
        on_gpu = self._device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=distributed.FileStore(meeting_file, self.size),  # type: ignore[attr-defined]
            rank=self.rank,
            world_size=self.size,
            timeout=_TIMEOUT,
            device_id=self._device if on_gpu else None,
        )

    def leave(self) -> None:
        # NCCL would wait for peers that are gone. Its process is about to end.
        if distributed.is_initialized() and self._device.type == "cpu":
            distributed.destroy_process_group()

    def sum(self, part: Tensor) -> Tensor:
        """Overwrites `part`."""
        part = part.contiguous()
        distributed.all_reduce(part)
        return part

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's part, side by side in the last dimension."""
        part = part.contiguous()
        parts = [torch.empty_like(part) for _ in range(self.size)]
        distributed.all_gather(parts, part)
        return torch.cat(parts, -1)

    def least(self, number: int) -> int:
        return int(self.gather(torch.tensor([number], device=self._device)).min())
