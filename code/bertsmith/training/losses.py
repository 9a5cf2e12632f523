"""The mean training loss."""

import torch
from torch import Tensor

from bertsmith.replica import Replica


class MeanLoss:
    """Adds up on the device, so that no update waits for its loss to be read."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._sums = torch.zeros(2, dtype=torch.float64, device=replica.device)  # this replica's loss, and weight

    def add(self, loss_sum: Tensor, weight: float, skipped: Tensor) -> None:
        """`weight` is that of the whole update, so only the leader counts it."""
        self._sums[0].add_(loss_sum.masked_fill(skipped, 0.0))
        self._sums[1].add_(~skipped, alpha=weight if self._replica.leads else 0.0)

    def mean(self) -> float | None:
        """Over all replicas; None if every update was skipped."""
        loss, weight = self.dump()
        return loss / weight if weight else None

    def reset(self) -> None:
        self._sums.zero_()

    def dump(self) -> list[float]:
        return self._replica.total(self._sums.clone()).tolist()

    def restore(self, values: list[float]) -> None:
        self._sums.copy_(torch.tensor(values, dtype=torch.float64) * self._replica.leads)
