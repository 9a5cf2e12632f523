"""Choosing the checkpoint to carry on from, on whichever host holds it."""

import json
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load, load_file, save
from torch import Tensor

from bertsmith.faults import counted, listing
from bertsmith.log import say
from bertsmith.replica import Replica
from bertsmith.training.checkpoints import folders
from bertsmith.training.checkpoints.folders import Folder
from bertsmith.training.job import Job
from bertsmith.training.recipe import differences, recipe_of, rows_per_replica, with_batch_size

OTHER_RUNS_SHOWN = 3


@dataclass(frozen=True)
class Resumption:
    """The same on every replica, except that only the holder has `folder`."""

    job: Job
    holder: int
    folder: Folder | None
    final: bool

    def read(self, name: str, replica: Replica) -> bytes:
        return replica.share((self.folder.path / name).read_bytes() if self.folder else b"", self.holder)

    def tensors(self, name: str, replica: Replica) -> dict[str, Tensor]:
        """Sent one at a time, since every replica of a host holds its own copy of whatever is in transit."""
        held = load_file(self.folder.path / name) if self.folder else {}
        if replica.world_size == 1:
            return held
        tensors: dict[str, Tensor] = {}
        for key in json.loads(replica.share(json.dumps(list(held)).encode(), self.holder)):
            tensors |= load(replica.share(save({key: held.pop(key)}) if self.folder else b"", self.holder))
        return tensors


def find_resumption(job: Job, replica: Replica) -> Resumption | None:
    root, remarks = job.outputs.checkpoints, list[str]()
    folder, batch_size = _furthest_whole(job, remarks) if root and replica.local_rank == 0 else (None, 0)
    progress, batch_sizes = replica.gather(folder.progress if folder else -1, batch_size)
    for remark in remarks:
        say(remark)
    if max(progress) < 0:
        return None
    holder = progress.index(max(progress))
    step, final = divmod(progress[holder], 2)
    if replica.rank == holder and folder:
        what = "This job has finished before; its model comes from" if final else f"Resuming at update {step} from"
        same = batch_size == job.prepared.plan.batch_size
        say(f"{what} {folder.path}." + ("" if same else f" Its updates keep their {counted(batch_size, 'row')}."))
    resumed = with_batch_size(job, batch_sizes[holder])
    return Resumption(resumed, holder, folder if replica.rank == holder else None, bool(final))


def about(job: Job) -> dict[str, Any]:
    """A checkpoint's manifest says this of the run."""
    return {"recipe": recipe_of(job), "rows_per_replica": rows_per_replica(job)}


def _furthest_whole(job: Job, remarks: list[str]) -> tuple[Folder | None, int]:
    """With its batch size. `remarks` gains a line for each checkpoint that is passed over."""
    assert job.outputs.checkpoints
    other_runs: dict[str, list[str]] = {}
    for folder in folders.list_folders(job.outputs.checkpoints):
        manifest = folders.read_manifest(folder)
        if manifest is None:
            remarks.append(
                f"Warning: The checkpoint {folder.path} is incomplete, and is skipped: it has no whole manifest."
            )
        elif folders.is_newer(manifest):
            remarks.append(f"Warning: The checkpoint {folder.path} is from a newer bertsmith, and is left alone.")
        elif differing := differences(recipe := _recipe_against(manifest, job), manifest["recipe"]):
            other_runs.setdefault(folder.run, [folder.path.name, *differing])
        elif cause := folders.damage(folder, manifest):
            remarks.append(f"Warning: The checkpoint {folder.path} is incomplete, and is skipped: {cause}.")
        else:
            return folder, recipe["global_batch_size"]
    for name, *differing in sorted(other_runs.values(), key=len)[:OTHER_RUNS_SHOWN]:
        remarks.append(f"Warning: The checkpoint {name} is left alone. Its run differs in {listing(differing, 8)}.")
    if remarks:
        remarks.append("Starting afresh.")
    return None, 0


def _recipe_against(manifest: dict[str, Any], job: Job) -> dict[str, Any]:
    """Where only the hardware would change the size of an update, the checkpoint's size stands."""
    batch_size = manifest["recipe"].get("global_batch_size")
    keeps = isinstance(batch_size, int) and batch_size > 0 and rows_per_replica(job) is not None
    return recipe_of(
        with_batch_size(job, batch_size) if keeps and manifest.get("rows_per_replica") == rows_per_replica(job) else job
    )
