"""Putting a model and its results into the output folders, without losing what was there.

A new model is staged, and then renamed to ARRIVING inside the model folder. From that one rename on, it is the folder's
model: whoever opens the folder reads it there, until its files have been linked into place. So a kill at any moment
leaves the old model or the new.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from bertsmith.errors import UserError
from bertsmith.files import (
    METRICS,
    REPORT,
    SUSPECT_LABELS,
    TEST_RESULT,
    TO_LABEL,
    VAL_PREDICTIONS,
    Outputs,
    read_json_object,
)
from bertsmith.models.folders import files_of_checkpoint
from bertsmith.models.layout import ARRIVING, CHECKPOINT, MANIFEST, Layout
from bertsmith.models.manifest import Manifest, read_manifest
from bertsmith.process import log
from bertsmith.staging import fsync_folder, link_into, publishing, replacing, staging_folder

FAST_BERT_FILES = ("labels_metadata.json", TEST_RESULT)  # it put the second among the results too
RESULT_FILES = (METRICS, REPORT, VAL_PREDICTIONS, TEST_RESULT, SUSPECT_LABELS, TO_LABEL)


def holds_model(folder: Path) -> bool:
    """Ours, fast-bert's, or a plain transformers checkpoint."""
    return any(os.path.exists(folder / name) for name in (ARRIVING, CHECKPOINT, "config.json"))


def holds_finished_model(folder: Path) -> bool:
    """Only our own manifest can say that a model is not."""
    try:
        return bool(read_json_object(folder / MANIFEST).get("finished", True))
    except UserError:
        return holds_model(folder)


@dataclass(frozen=True)
class Earlier:
    """Where an earlier model and its results have gone."""

    folder: Path
    is_spare: bool  # they are those of the same job, and are needed only until the new model has all that they had

    def announce(self) -> None:
        log(f"Moved the earlier {' and '.join(sorted(path.name for path in self.folder.iterdir()))} to {self.folder}.")

    def conclude(self, is_replaced: bool) -> None:
        """Once the job is over. A spare goes if the new model has taken its place in full."""
        if self.is_spare and is_replaced:
            shutil.rmtree(self.folder)
            with suppress(OSError):  # it holds others
                self.folder.parent.rmdir()
        elif self.is_spare:
            self.announce()


def save_model(staged: Path, outputs: Outputs) -> Earlier | None:
    """`staged` is a whole model, in a staging folder of `outputs.model`. The results folder is left without results."""
    settle(outputs.model)
    is_spare = _is_rerun(outputs.model, read_manifest(staged)) and not _were_edited(outputs.results)
    earlier = None
    if not is_spare or Layout.of(outputs.model).onnx.exists():
        files = {"model": _model_files(outputs.model), "results": _result_files(outputs.results)}
        earlier = _set_aside(outputs, files, is_spare)
    for path in _result_files(outputs.results):  # first, so that they never describe the wrong model
        path.unlink()
    fsync_folder(staged)
    staged.rename(outputs.model / ARRIVING)
    settle(outputs.model)
    return earlier


def write_card(folder: Path, write: Callable[[Path], None]) -> None:
    """It gets the time of the model's config, so that an edit shows."""
    layout = Layout.of(folder)
    with replacing(layout.card) as card:
        write(card)
        written = layout.config.stat().st_mtime_ns
        os.utime(card, ns=(written, written))


def settle(folder: Path) -> None:
    """Put an arriving model in its place. This can be killed, and called again."""
    arriving = folder / ARRIVING
    if not os.path.isdir(arriving):
        return
    with publishing(folder, MANIFEST, [path.name for path in _model_files(folder)]) as staging:
        link_into(staging, arriving.iterdir())
    with staging_folder(folder) as discarded:
        arriving.rename(discarded / ARRIVING)


@contextmanager
def publishing_results(folder: Path) -> Iterator[Path]:
    with publishing(folder, METRICS, RESULT_FILES) as staging:
        yield staging
        written = (staging / METRICS).stat().st_mtime_ns
        for path in staging.iterdir():  # all get the same time, so that an edit shows
            os.utime(path, ns=(written, written))


def folder_for_rejected(outputs: Outputs) -> Path:
    """For the results of a job that saves no model. Those of a model that stays must stay too."""
    folder = (outputs.root or outputs.results) / "rejected" if holds_model(outputs.model) else outputs.results
    if _were_edited(folder):
        _set_aside(outputs, {folder.name: _result_files(folder)}, is_spare=False)
    return folder


def _is_rerun(folder: Path, new: Manifest) -> bool:
    """Whether the model there is an earlier stage of the new one, or the very same, and nobody has added to it."""
    try:
        old = read_manifest(folder)
    except UserError:
        return False
    if old.run != new.run or (old.finished and _weights(old) != _weights(new)):
        return False
    layout = Layout.of(folder)
    added = {path for path in layout.checkpoint.glob("*") if layout.name_of(path) not in old.checksums}
    return added <= {layout.card} and not _differ_in_time([*added, layout.config])


def _weights(manifest: Manifest) -> dict[str, str]:
    return {name: checksum for name, checksum in manifest.checksums.items() if name.endswith(".safetensors")}


def _were_edited(results: Path) -> bool:
    return _differ_in_time(_result_files(results))


def _differ_in_time(paths: list[Path]) -> bool:
    return len({path.stat().st_mtime_ns for path in paths if path.exists()}) > 1


def _model_files(folder: Path) -> list[Path]:
    plain = files_of_checkpoint(folder) if (folder / "config.json").is_file() else []
    layout = Layout.of(folder)
    ours = [layout.checkpoint, layout.onnx, *layout.side_files, *(folder / name for name in FAST_BERT_FILES)]
    return [*filter(Path.exists, ours), *(path for path in plain if path.parent == folder)]


def _result_files(folder: Path) -> list[Path]:
    return [folder / name for name in RESULT_FILES if (folder / name).is_file()]


def _set_aside(outputs: Outputs, files: Mapping[str, list[Path]], is_spare: bool) -> Earlier | None:
    """In the next numbered folder, with a subfolder for each key."""
    files = {name: paths for name, paths in files.items() if paths}
    if not files:
        return None
    shelf = _lasting_folder(outputs) / "earlier"
    with staging_folder(shelf) as staging:
        for name, paths in files.items():
            link_into(staging / name, paths)
        numbered = (shelf / str(number) for number in count(1))
        kept = next(path for path in numbered if not os.path.lexists(path))
        staging.rename(kept)
    earlier = Earlier(kept, is_spare)
    if not is_spare:
        earlier.announce()
    return earlier


def _lasting_folder(outputs: Outputs) -> Path:
    """In a container, only what is mounted outlives the job."""
    if outputs.root:
        return outputs.root
    outputs.results.mkdir(parents=True, exist_ok=True)
    container = Path("/").stat().st_dev
    only_model_is_mounted = outputs.results.stat().st_dev == container != outputs.model.stat().st_dev
    return outputs.model if only_model_is_mounted else outputs.results
