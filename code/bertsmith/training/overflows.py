"""Telling a lone overflow from a run that has diverged."""

import torch
from torch import Tensor

from bertsmith.faults import UserError, counted
from bertsmith.replica import Replica

MOST_IN_A_ROW = 25  # fp16's loss scale is far below 1 by then


class Overflows:
    """Counts, on the device, the updates that were skipped because their gradients were not finite."""

    def __init__(self, replica: Replica) -> None:
        self._counts = torch.zeros(2, device=replica.device)  # in all, and in a row

    def note(self, overflowed: Tensor) -> None:
        self._counts += overflowed
        self._counts[1].mul_(overflowed)

    def require_recovery(self, steps: int, precision: str, ended: bool = False) -> int:
        """Returns how many were skipped. At its end, a short run is judged by its share of them."""
        skipped, in_a_row = map(int, self._counts.tolist())
        if in_a_row >= MOST_IN_A_ROW or (ended and in_a_row and 2 * skipped >= steps):
            other = ", or set precision to bf16 or fp32" if precision == "fp16" else ""
            raise UserError(
                f"Training diverged: the gradients were not finite in {skipped} of {counted(steps, 'update')}, "
                f"the last included. Lower lr{other}. No model is saved."
            )
        return skipped

    def dump(self) -> list[float]:
        return self._counts.tolist()

    def restore(self, values: list[float]) -> None:
        self._counts.copy_(torch.tensor(values))
