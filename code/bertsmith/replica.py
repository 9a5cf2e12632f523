"""One process's place among those that train together."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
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

    @property
    def pass_cost(self) -> int:
        """Roughly what one more forward pass costs, in tokens. A GPU has time to spare for padding."""
        return 4096 if self.device.type == "cuda" else 128

    def total(self, tensor: Tensor) -> Tensor:
        """Sum over all replicas, in place. Each of them must call it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor
