"""Saving checkpoints, and choosing one to resume from.

SageMaker copies a checkpoint to S3 file by file, so a rename would prove nothing about what comes back. Files are
written in place, the manifest last, and sizes and hashes are verified before use. Other files are never touched.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from bertsmith import __version__
from bertsmith.distributed import Replica
from bertsmith.errors import JobError, UserError, disk_fault, listing, plural
from bertsmith.files import read_json_object, write_json
from bertsmith.job import Job
from bertsmith.migration import Versioned, is_newer
from bertsmith.process import log
from bertsmith.staging import fsync_file
from bertsmith.training.fingerprint import (
    differences,
    fingerprint_against,
    fingerprint_of,
    rows_per_replica,
    run_name,
)
from bertsmith.training.variants import with_batch_size

MANIFEST = "manifest.json"
STATE, WEIGHTS, OPTIMIZER, BEST = "state.json", "weights.safetensors", "optimizer.safetensors", "best.safetensors"
FILES = (MANIFEST, STATE, WEIGHTS, OPTIMIZER, BEST)
UPLOADING, UPLOADED = ".sagemaker-uploading", ".sagemaker-uploaded"

_NAME = re.compile(r"step-(\d+)-([0-9a-f]{8})(-final)?_*")

OTHER_RUNS_SHOWN = 3
INTERVAL_SECONDS = 300.0
INTERVAL_RATIO = 100  # the interval is at least this many times the last save's duration, so saves cost about 1%

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path
    step: int
    run: str
    final: bool

    @property
    def progress(self) -> int:
        """As one number, which replicas can exchange."""
        return 2 * self.step + self.final


def folder_for(root: Path, step: int, run: str, final: bool) -> CheckpointFolder:
    suffix = "-final" if final else ""
    folder = CheckpointFolder(root / f"step-{step:08d}-{run}{suffix}", step, run, final)
    while is_newer(read_manifest(folder) or {}):
        folder = replace(folder, path=Path(f"{folder.path}_"))
    return folder


def list_folders(root: Path) -> list[CheckpointFolder]:
    """The furthest first."""
    matches = filter(None, (_NAME.fullmatch(path.name) for path in root.glob("step-*")))
    folders = (CheckpointFolder(root / match[0], int(match[1]), match[2], bool(match[3])) for match in matches)
    ours = (folder for folder in folders if any(os.path.isfile(folder.path / name) for name in FILES))
    return sorted(ours, key=lambda folder: -folder.progress)


def write_checkpoint(
    folder: CheckpointFolder, about: Mapping[str, Any], writers: Mapping[str, Callable[[Path], None]]
) -> None:
    remove(folder)  # a damaged one of the same step
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        files = {}
        for name, writer in writers.items():
            writer(folder.path / name)
            files[name] = _describe(fsync_file(folder.path / name))
        manifest = {**about, "bertsmith_version": __version__, "files": files}
        write_json(folder.path / MANIFEST, manifest)
        fsync_file(folder.path / MANIFEST)
    except Exception:
        remove(folder)
        raise


def read_manifest(folder: CheckpointFolder) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    with suppress(UserError):
        manifest = read_json_object(folder.path / MANIFEST)
        if is_newer(manifest) or all(isinstance(manifest.get(key), dict) for key in ("recipe", "files")):
            return manifest
    return None


def find_damage(folder: CheckpointFolder, manifest: Mapping[str, Any]) -> str | None:
    needed = (STATE, WEIGHTS, BEST) if folder.final else (STATE, WEIGHTS, BEST, OPTIMIZER)
    for name in needed:
        try:
            if _describe(folder.path / name) != manifest["files"].get(name):
                return f"{name} is cut short or changed"
        except OSError:
            return f"{name} is missing"
    return None


def prune(root: Path, run: str, keep: Collection[CheckpointFolder]) -> None:
    for folder in list_folders(root):
        is_spent = folder.run == run and folder not in keep and not is_newer(read_manifest(folder) or {})
        if is_spent and not _is_uploading(folder):
            remove(folder)


def remove(folder: CheckpointFolder) -> None:
    with suppress(OSError):  # such as that the folder holds someone else's file
        for name in FILES:
            for suffix in ("", UPLOADING, UPLOADED):
                (folder.path / f"{name}{suffix}").unlink(missing_ok=True)
        for leftover in folder.path.glob(".tmp??????"):  # safetensors' own, if it was killed
            leftover.unlink(missing_ok=True)
        folder.path.rmdir()


def _is_uploading(folder: CheckpointFolder) -> bool:
    def marked(name: str, marker: str) -> bool:
        return os.path.exists(folder.path / f"{name}{marker}")

    return any(marked(name, UPLOADING) and not marked(name, UPLOADED) for name in FILES)


def _describe(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


@dataclass(frozen=True)
class ResumePoint:
    """The same on every replica, except that only the holder has `folder`."""

    job: Job
    holder: int
    folder: CheckpointFolder | None
    final: bool

    def read(self, name: str, replica: Replica) -> bytes:
        return replica.share((self.folder.path / name).read_bytes() if self.folder else b"", self.holder)

    def tensors(self, name: str, replica: Replica) -> dict[str, Tensor]:
        """Sent one at a time, since every replica of a host holds its own copy of whatever is in transit."""
        held = load_file(self.folder.path / name) if self.folder else {}
        if replica.world_size == 1:
            return held
        tensors: dict[str, Tensor] = {}
        keys = json.loads(replica.share(json.dumps(list(held)).encode(), self.holder))
        for key in keys:
            content = save({key: held.pop(key)}) if self.folder else b""
            tensors |= load(replica.share(content, self.holder))
        return tensors


def find_resume_point(job: Job, replica: Replica) -> ResumePoint | None:
    """The furthest intact checkpoint that any host has."""
    notes: list[str] = []
    folder, batch_size = None, 0
    if job.outputs.checkpoints and replica.local_rank == 0:
        folder, batch_size = _latest_intact(job, notes)
    progress, batch_sizes = replica.gather(folder.progress if folder else -1, batch_size)
    for note in notes:
        log(note)
    if max(progress) < 0:
        return None
    holder = progress.index(max(progress))
    if replica.rank != holder:
        folder = None
    if folder:
        log(_describe_resuming(job, folder, batch_size))
    return ResumePoint(with_batch_size(job, batch_sizes[holder]), holder, folder, final=progress[holder] % 2 == 1)


def _describe_resuming(job: Job, folder: CheckpointFolder, batch_size: int) -> str:
    if not folder.final:
        line = f"Resuming at update {folder.step} from {folder.path}."
    elif job.validates_only:
        line = f"This was validated before; its predictions come from {folder.path}."
    else:
        line = f"This job has finished before; its model comes from {folder.path}."
    if batch_size != job.prepared.schedule.batch_size:
        line += f" It keeps that run's batch size of {plural(batch_size, 'row')}."
    return line


def describe_run(job: Job) -> dict[str, Any]:
    """A checkpoint's manifest says this of the run."""
    return {
        **Versioned().model_dump(),
        "recipe": fingerprint_of(job),
        "rows_per_replica": rows_per_replica(job),
        "plan": job.plan.model_dump(mode="json"),
    }


def _latest_intact(job: Job, notes: list[str]) -> tuple[CheckpointFolder | None, int]:
    """With its batch size. `notes` gains a line for each checkpoint that is passed over."""
    assert job.outputs.checkpoints
    other_runs: dict[str, list[str]] = {}  # the name of each one's furthest folder, and then what differs
    for folder in list_folders(job.outputs.checkpoints):
        manifest = read_manifest(folder)
        if manifest is None:
            notes.append(
                f"Warning: The checkpoint {folder.path} is incomplete, and is skipped: it has no valid manifest."
            )
        elif is_newer(manifest):
            notes.append(f"Warning: The checkpoint {folder.path} is from a newer bertsmith, and is left alone.")
        elif differing := differences(fingerprint_against(manifest, job), manifest["recipe"]):
            other_runs.setdefault(folder.run, [folder.path.name, *differing])
        elif cause := find_damage(folder, manifest):
            notes.append(f"Warning: The checkpoint {folder.path} is incomplete, and is skipped: {cause}.")
        else:
            return folder, manifest["recipe"]["global_batch_size"]
    for name, *differing in sorted(other_runs.values(), key=len)[:OTHER_RUNS_SHOWN]:
        notes.append(f"Warning: The checkpoint {name} is left alone. Its run differs in {listing(differing, 8)}.")
    if notes:
        notes.append("Training starts from the beginning.")
    return None, 0


class SaveError(JobError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"Error: {cause}")
        self.cause = cause


class Checkpointer:
    """The first replica that has a checkpoint folder writes. If none has, nothing is ever due."""

    def __init__(self, job: Job, replica: Replica, resume_point: ResumePoint | None, step: int) -> None:
        self._job = job
        self._replica = replica
        (able,) = replica.gather(job.outputs.checkpoints is not None)
        self.enabled = any(able)
        is_writer = self.enabled and able.index(1) == replica.rank
        self._root = job.outputs.checkpoints if is_writer else None
        self._run = run_name(fingerprint_of(job))
        self._kept = [resume_point.folder] if resume_point and resume_point.folder else []
        self.saved_step = step if resume_point else None
        self._due_at = time.monotonic() + INTERVAL_SECONDS

    def is_due(self, step: int) -> bool:
        if not self.enabled:
            return False
        if every := self._job.settings.checkpoint_steps:
            return step % every == 0
        (due,) = self._replica.gather(self._root is not None and time.monotonic() > self._due_at)
        return any(due)

    def save(self, step: int, state: str, tensors: Mapping[str, Tensors], final: bool = False) -> float:
        """Returns the seconds that it took."""
        start = time.monotonic()
        if self._root:
            self._write(self._root, folder_for(self._root, step, self._run, final), state, tensors)
        self.saved_step = step
        seconds = time.monotonic() - start
        self._due_at = time.monotonic() + max(INTERVAL_SECONDS, INTERVAL_RATIO * seconds)
        return seconds

    def _write(self, root: Path, folder: CheckpointFolder, state: str, tensors: Mapping[str, Tensors]) -> None:
        writers: dict[str, Callable[[Path], None]] = {
            name: partial(_write_tensors, each) for name, each in tensors.items()
        }
        writers[STATE] = partial(_write_text, state)
        try:
            write_checkpoint(folder, describe_run(self._job), writers)
        except (OSError, SafetensorError) as error:
            earlier = f" The one before, {self._kept[-1].path.name}, is intact." if self._kept else ""
            raise SaveError(f"Cannot write a checkpoint in {root}: {disk_fault(error)}{earlier}") from None
        self._kept = [*self._kept[-1:], folder]
        prune(root, self._run, self._kept)


def _write_tensors(tensors: Tensors, path: Path) -> None:
    seen: set[int] = set()
    apart = {}
    for name, tensor in tensors.items():  # safetensors refuses tied weights
        apart[name] = tensor.clone() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    save_file(apart, path)


def _write_text(text: str, path: Path) -> None:
    path.write_text(text, encoding="utf-8")
