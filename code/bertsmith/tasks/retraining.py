"""Training from a model of the same task: checks that the new one loses nothing unasked."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from bertsmith.errors import Findings, names
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import ModelSource, StartingModel
from bertsmith.models.trained_rows import lacks_record
from bertsmith.settings.schema import Settings


@dataclass(frozen=True)
class EarlierTarget:
    name: str  # in the starting model, which may have several targets where the job has one, or the reverse
    manifest: Manifest  # with the names that label_map gives its labels


def saved_start(model: ModelSource | StartingModel) -> SavedModel | None:
    """The starting model, if it is a trained one in a folder."""
    folder = model.checkpoint if isinstance(model, ModelSource) else model.folder
    return SavedModel.at(folder) if model.has_weights and isinstance(folder, Path) else None


def earlier_targets(model: ModelSource | StartingModel, settings: Settings) -> dict[str, EarlierTarget]:
    """For each of the job's targets, the starting model's, if it has that one and for the same task."""
    saved = saved_start(model)
    if saved is None:
        return {}
    manifests, own = saved.manifest.by_target, settings.by_target
    return {
        name: EarlierTarget(earlier, manifests[earlier].relabelled(own[name].label_map))
        for name, earlier in saved.matching_targets(settings).items()
        if manifests[earlier].task == own[name].task
    }


def earlier_manifests(model: ModelSource | StartingModel, settings: Settings) -> dict[str, Manifest]:
    return {name: earlier.manifest for name, earlier in earlier_targets(model, settings).items()}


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
    saved = saved_start(model)
    if not (saved and earlier_targets(model, settings)):
        return
    if lacks_record(Path(model.checkpoint)):
        findings.warn(
            "The starting model has no record of its training rows. If any are scored here, the score is too high."
        )
    if lost := [name for name in saved.manifest.other_cols if name not in settings.input_cols]:
        findings.warn(
            f"The starting model read the column {names(lost)}, and this job does not, so the two are not compared. "
            "To keep it, give the same columns as in its training."
        )
