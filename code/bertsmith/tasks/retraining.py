"""Training from a model of the same task: checks that the new one loses nothing unasked."""

from collections.abc import Collection
from pathlib import Path

from bertsmith.errors import Findings, names
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import ModelSource, StartingModel
from bertsmith.models.trained_rows import lacks_record
from bertsmith.settings.by_target import SOLE
from bertsmith.settings.schema import Settings


def saved_start(model: ModelSource | StartingModel) -> SavedModel | None:
    """The starting model, if it is a trained one in a folder."""
    folder = model.checkpoint if isinstance(model, ModelSource) else model.folder
    return SavedModel.at(folder) if model.has_weights and isinstance(folder, Path) else None


def earlier_model(model: ModelSource | StartingModel, task: str, target: str = SOLE) -> Manifest | None:
    """The starting model's description, or that of one of its targets, if it was trained for this task."""
    saved = saved_start(model)
    if saved is None:
        return None
    manifest = saved.manifest if target == SOLE else saved.manifest.targets.get(target)
    return manifest if manifest and manifest.task == task else None


def check_labels_stay(
    earlier: Manifest | None, labels: Collection[str], listed: Collection[str] | None, findings: Findings
) -> None:
    """`listed` are the label file's. A file that has none of the earlier labels is for another task."""
    if earlier is None or set(earlier.labels).isdisjoint(labels):
        return
    if gone := [label for label in earlier.labels if label not in labels and (listed is None or label in listed)]:
        findings.error(
            f"The starting model has {names(gone)}, but no training row does, so the new model would lose "
            f"{'that label' if len(gone) == 1 else 'those labels'}. Train on the old rows too, or set label_file to a "
            "list of the labels to keep."
        )


def check_starting_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    if not (earlier := earlier_model(model, settings.task)):
        return
    if lacks_record(Path(model.checkpoint)):
        findings.warn(
            "The starting model has no record of its training rows. If any are scored here, the score is too high."
        )
    if lost := [name for name in earlier.other_cols if name not in settings.input_cols]:
        findings.warn(
            f"The starting model read the column {names(lost)}, and this job does not, so the two are not compared. "
            "To keep it, give the same columns as in its training."
        )
