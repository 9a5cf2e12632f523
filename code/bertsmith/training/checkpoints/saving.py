"""When checkpoints are written, by whom, and which are kept."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from bertsmith.faults import JobError, disk_fault
from bertsmith.replica import Replica
from bertsmith.training.checkpoints import folders
from bertsmith.training.checkpoints.resuming import Resumption, about
from bertsmith.training.job import Job
from bertsmith.training.recipe import recipe_of, run_name

INTERVAL_SECONDS = 300.0
PATIENCE = 100  # the interval is at least this many times the last save's duration, so saves cost about 1%

Tensors = Mapping[str, Tensor]


class SaveError(JobError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"Error: {cause}")
        self.cause = cause


class Saver:
    """The first replica that has a checkpoint folder writes. If none has, nothing is ever due."""

    def __init__(self, job: Job, replica: Replica, resumption: Resumption | None, step: int) -> None:
        self._job, self._replica = job, replica
        (able,) = replica.gather(job.outputs.checkpoints is not None)
        self.enabled = any(able)
        self._root = job.outputs.checkpoints if self.enabled and able.index(1) == replica.rank else None
        self._run = run_name(recipe_of(job))
        self._kept = [resumption.folder] if resumption and resumption.folder else []
        self.saved_step = step if resumption else None
        self._due_at = time.monotonic() + INTERVAL_SECONDS

    def is_due(self, step: int) -> bool:
        if every := self._job.settings.checkpoint_steps:
            return self.enabled and step % every == 0
        return self.enabled and any(self._replica.gather(bool(self._root) and time.monotonic() > self._due_at)[0])

    def save(self, step: int, state: str, tensors: Mapping[str, Tensors], final: bool = False) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        if self._root:
            self._write(self._root, folders.folder_for(self._root, step, self._run, final), state, tensors)
        self.saved_step, seconds = step, time.monotonic() - start
        self._due_at = time.monotonic() + max(INTERVAL_SECONDS, PATIENCE * seconds)
        return seconds

    def _write(self, root: Path, folder: folders.Folder, state: str, tensors: Mapping[str, Tensors]) -> None:
        writers: dict[str, Callable[[Path], None]] = {
            name: partial(_write_tensors, each) for name, each in tensors.items()
        }
        writers[folders.STATE] = partial(_write_text, state)
        try:
            folders.write(folder, about(self._job), writers)
        except (OSError, SafetensorError) as error:
            earlier = f" The one before, {self._kept[-1].path.name}, is whole." if self._kept else ""
            raise SaveError(f"Cannot write a checkpoint in {root}: {disk_fault(error)}{earlier}") from None
        self._kept = [*self._kept[-1:], folder]
        folders.prune(root, self._run, self._kept)


def _write_tensors(tensors: Tensors, path: Path) -> None:
    seen: set[int] = set()
    apart = {}
    for name, tensor in tensors.items():  # safetensors refuses tied weights
        apart[name] = tensor.clone() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    save_file(apart, path)


def _write_text(text: str, path: Path) -> None:
    path.write_text(text, encoding="utf-8")
