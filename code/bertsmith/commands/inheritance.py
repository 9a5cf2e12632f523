"""What a job takes over from its starting model: how to read the data, and what to promise of its answers."""

import json
from dataclasses import replace
from pathlib import Path

from bertsmith import migration
from bertsmith.data.inherit import inherit
from bertsmith.data.sources import find_label_file, find_sources
from bertsmith.data.spelling import merge_spellings
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.models.config import default_length
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import ModelSource
from bertsmith.settings.resolve import Resolved
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.retraining import earlier_model


def read_inheriting(
    resolved: Resolved, model: ModelSource | None, inputs: Inputs, findings: Findings
) -> tuple[Resolved, Dataset | None]:
    """Reads the data, and returns it with the settings that it was read by."""
    settings, spec, earlier = resolved.settings, TASKS[resolved.settings.task], None
    if model and settings.format_version > 1 and not (settings.model_candidates or spec.is_language_model):
        with findings.collecting():
            earlier = earlier_model(model, settings.task)
    if not (model and earlier):
        return resolved, spec.read(settings, inputs, findings)

    reading, promises = _reading(resolved, model, earlier, inputs), _promises(resolved, earlier)
    changes, of_data = reading | promises, Findings(is_sample=findings.is_sample)
    dataset = spec.read(settings.model_copy(update=changes), inputs, of_data)
    if dataset and not find_label_file(settings, inputs, Findings()):
        dataset = _spelled_as(earlier, dataset, of_data)
    if promises and dataset and dataset.label_set and set(dataset.label_set.labels).isdisjoint(earlier.labels):
        changes, of_data = reading, Findings(is_sample=findings.is_sample)  # the file is for another task
        dataset = spec.read(settings.model_copy(update=changes), inputs, of_data)
    if changes:
        shown = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in changes.items())
        findings.note(f"Inherited from the starting model: {shown}.")
    findings.extend(of_data)
    origins = {**resolved.origins, **dict.fromkeys(changes, "the starting model")}
    return replace(resolved, settings=settings.model_copy(update=changes), origins=origins), dataset


def _spelled_as(earlier: Manifest, dataset: Dataset, findings: Findings) -> Dataset:
    """Or `Billing` would be a new label, and `billing` would vanish."""
    if (label_set := dataset.label_set) is None:
        return dataset
    meant = merge_spellings(dict.fromkeys(label_set.labels, 1), earlier.labels, findings)
    labels = tuple(meant.get(label, label) for label in label_set.labels)
    ids = {number: meant.get(label, label) for number, label in label_set.ids.items()}
    return replace(dataset, label_set=replace(label_set, labels=labels, ids=ids))  # type: ignore[type-var]


def _reading(resolved: Resolved, model: ModelSource, manifest: Manifest, inputs: Inputs) -> dict[str, object]:
    """Only a model that bertsmith trained says how it read its file and its texts."""
    settings, saved = resolved.settings, SavedModel.at(Path(model.checkpoint))
    if not (saved and saved.is_ours):
        return {}
    earlier, changes = saved.training_settings(), {}
    if source := find_sources(settings, inputs, False, Findings()).get("train"):
        changes = inherit(earlier, settings, resolved.origins, source.parts[0], "train", TASKS[settings.task].read_part)
    usual = settings.model_copy(update={"max_seq_length": default_length(model.config)})
    for key in ("long_text", "max_windows", "max_seq_length"):
        if key not in resolved.origins and getattr(earlier, key) != getattr(usual, key):
            changes[key] = getattr(earlier, key)
    cut_by_default = migration.truncated_by_default(manifest.format_version) and "max_seq_length" not in changes
    if cut_by_default and changes.get("long_text") == "truncate":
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
    return {key: value for key, value in promises.items() if value and key not in resolved.origins}
