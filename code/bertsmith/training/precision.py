"""Mixed precision for training: autocast, TF32, the fp16 loss scale, and counting overflows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bertsmith.distributed import Replica
from bertsmith.errors import UserError, plural
from bertsmith.job import Job

MAX_IN_A_ROW = 25  # fp16's loss scale is far below 1 by then


FIRST_SCALE = 2.0**13  # torch's 2**16 costs a short run its first few updates
GROWTH_INTERVAL = 2000
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def autocast(job: Job) -> torch.autocast:
    return torch.autocast(job.device_type, HALF_TYPES.get(job.precision), enabled=job.precision in HALF_TYPES)


@contextmanager
def tensor_cores(job: Job) -> Iterator[None]:
    """TF32 for a GPU's fp32 multiplies, unless the `precision` setting itself asks for fp32."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    matmul.allow_tf32 = _uses_tf32(job)
    try:
        yield
    finally:
        matmul.allow_tf32 = before


@contextmanager
def job_precision(job: Job) -> Iterator[None]:
    with tensor_cores(job), autocast(job):
        yield


def lowers_precision(job: Job) -> bool:
    return job.precision in HALF_TYPES or _uses_tf32(job)


def without_cudnn_attention() -> AbstractContextManager[object]:
    """cuDNN's, the default on an H100, gives NaN gradients for some masked inputs (pytorch/pytorch#196678)."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _uses_tf32(job: Job) -> bool:
    return job.device_type == "cuda" and job.settings.precision != "fp32"


class LossScale:
    """Halves on an overflow and doubles after a long run without one. In other precisions it stays at 1.

    It lives on the device, so that no update waits to learn whether it overflowed.
    """

    def __init__(self, replica: Replica, enabled: bool) -> None:
        self._enabled, self._world_size = enabled, replica.world_size
        # The loss is multiplied by world_size too, and an update must not overflow sooner for that.
        self.value = torch.tensor(FIRST_SCALE / replica.world_size if enabled else 1.0, device=replica.device)
        self._clean_updates = torch.zeros((), dtype=torch.int64, device=replica.device)

    def adjust(self, overflowed: Tensor) -> None:
        if self._enabled:
            self._clean_updates = (self._clean_updates + 1) * ~overflowed
            grows = self._clean_updates % GROWTH_INTERVAL == 0
            self.value = self.value * torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))

    def dump(self) -> list[float]:
        return [float(self.value) * self._world_size, float(self._clean_updates)] if self._enabled else []

    def restore(self, values: list[float]) -> None:
        if self._enabled and values:
            self.value.fill_(values[0] / self._world_size)
            self._clean_updates.fill_(int(values[1]))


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
        if in_a_row >= MAX_IN_A_ROW or (ended and in_a_row and 2 * skipped >= steps):
            other = ", or set precision to bf16 or fp32" if precision == "fp16" else ""
            raise UserError(
                f"Training diverged: the gradients were not finite in {skipped} of {plural(steps, 'update')}, "
                f"the last included. Lower lr{other}. No model is saved."
            )
        return skipped

    def dump(self) -> list[float]:
        return self._counts.tolist()

    def restore(self, values: list[float]) -> None:
        self._counts.copy_(torch.tensor(values))
