"""One process's place among those that train together."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Replica:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone logs and writes."""
        return self.rank == 0

    def total(self, tensor: Tensor) -> Tensor:
        """Sum over all replicas, in place. Each of them must call it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, condition: bool) -> bool:
        """Whether it holds on any replica. Each of them must call it."""
        return bool(self.total(torch.tensor(int(condition), device=self.device)))


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory the copy joins the GPU's queue, so the host prepares batches ahead of the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
