"""What a job takes over from its starting model: how to read the data, and what to promise of its answers."""

from dataclasses import replace
from pathlib import Path

from bertsmith.data.inherit import inherit
from bertsmith.data.sources import find_label_file, find_sources
from bertsmith.data.spelling import merge_spellings
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.models.config import default_length
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import ModelSource
from bertsmith.settings.resolve import Resolved, describe_values
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.retraining import earlier_model
from bertsmith.tasks.supervised.dataset import LabelledDataset

ORIGIN = "the starting model"


def read_inheriting(
    resolved: Resolved, model: ModelSource | None, inputs: Inputs, findings: Findings
) -> tuple[Resolved, Dataset | None]:
    """Reads the data, and returns it with the settings that it was read by."""
    settings = resolved.settings
    spec = TASKS[settings.task]
    earlier = None
    if model and not settings.model_candidates and not spec.is_language_model:
        with findings.collecting():
            earlier = earlier_model(model, settings.task)
    if not (model and earlier):
        return resolved, spec.read(settings, inputs, findings)

    def read(changes: dict[str, object]) -> tuple[Dataset | None, Findings]:
        own = Findings(is_sample=findings.is_sample)
        return spec.read(resolved.with_defaults(changes).settings, inputs, own), own

    reading = _reading(resolved, model, inputs)
    promises = _promises(resolved, earlier)
    changes = reading | promises
    dataset, of_data = read(changes)
    if dataset and not find_label_file(settings, inputs, Findings()):
        dataset = _spelled_as(earlier, dataset, of_data)
    if promises and _is_for_another_task(dataset, earlier):
        changes = reading
        dataset, of_data = read(changes)
    if changes:
        findings.note(f"Inherited from the starting model: {describe_values(changes)}.")
    findings.extend(of_data)
    return resolved.with_defaults(changes, ORIGIN), dataset


def _is_for_another_task(dataset: Dataset | None, earlier: Manifest) -> bool:
    return bool(dataset and dataset.label_set and set(dataset.label_set.labels).isdisjoint(earlier.labels))


def _spelled_as(earlier: Manifest, dataset: Dataset, findings: Findings) -> Dataset:
    """Or `Billing` would be a new label, and `billing` would vanish."""
    if not (isinstance(dataset, LabelledDataset) and dataset.label_set):
        return dataset
    label_set = dataset.label_set
    meant = merge_spellings(dict.fromkeys(label_set.labels, 1), earlier.labels, findings)
    labels = tuple(meant.get(label, label) for label in label_set.labels)
    ids = {number: meant.get(label, label) for number, label in label_set.ids.items()}
    return dataset.with_label_set(replace(label_set, labels=labels, ids=ids))


def _reading(resolved: Resolved, model: ModelSource, inputs: Inputs) -> dict[str, object]:
    """Only a model that bertsmith trained says how it read its file and its texts."""
    saved = SavedModel.at(Path(model.checkpoint))
    if not (saved and saved.is_ours):
        return {}
    settings, earlier = resolved.settings, saved.training_settings()
    changes: dict[str, object] = {}
    if source := find_sources(settings, inputs, False, Findings()).get("train"):
        reader = TASKS[settings.task].read_part
        changes = inherit(earlier, settings, resolved.decided, source.parts[0], "train", reader)
    usual = {
        "long_text": settings.long_text,
        "max_windows": settings.max_windows,
        "max_seq_length": default_length(model.config),
    }
    for key, value in usual.items():
        if key not in resolved.decided and getattr(earlier, key) != value:
            changes[key] = getattr(earlier, key)
    nobody_chose_a_cut = saved.manifest.truncates_by_default and "max_seq_length" not in changes
    if nobody_chose_a_cut and changes.get("long_text") == "truncate":
        del changes["long_text"]
    return changes


def _promises(resolved: Resolved, manifest: Manifest) -> dict[str, object]:
    """What the earlier model's clients rely on."""
    decisions = manifest.decisions
    stays_multi_label = manifest.multi_label and resolved.settings.multi_label is not False
    promises = {
        "multi_label": stays_multi_label,
        "min_label_precision": stays_multi_label and decisions.min_label_precision,
        "target_precision": decisions.abstention and decisions.abstention.target_precision,
    }
    return {key: value for key, value in promises.items() if value and key not in resolved.decided}
