"""A classifier's data: reading labelled rows, holding some out, and tokenizing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.checks import detect_language
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.table import FileFormat, Table
from bertsmith.errors import Findings, listing, names, plural, quote
from bertsmith.files import TRAINED_ROWS, Inputs
from bertsmith.models.folders import describe_saved
from bertsmith.models.manifest import Manifest
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import StoredModel, Tokenized
from bertsmith.tasks.classification.label_checks import check_measured
from bertsmith.tasks.classification.label_reading import read_labels, read_labels_to_score
from bertsmith.tasks.classification.label_set import (
    align,
    rows_with,
)
from bertsmith.tasks.classification.label_texts import read_label_texts
from bertsmith.tasks.classification.labels import ParsedLabels
from bertsmith.tasks.labelled import (
    RowLabels,
    count_trained_on,
    make_rows,
    read_labelled,
    read_to_score,
    require_labelled,
    rows_trained_on,
    tokenize_splits,
    with_validation,
)

MAX_UNLABELLED = 20_000
LABEL_TEXTS, UNLABELLED = "label_texts", "unlabelled"  # in Prepared.extras
MIN_MISTAKES = 3  # that target_precision must allow among the validation rows


@dataclass(frozen=True)
class LabelledDataset:
    label_set: LabelSet
    splits: Mapping[str, Rows]
    training_format: FileFormat
    label_texts: Rows | None
    unlabelled: Rows | None  # of the training file

    def language(self) -> str | None:
        return detect_language(self.splits["train"].texts) if self.splits.get("train") else None

    def label_counts(self) -> dict[str, dict[str, int]]:
        return {
            split: {
                name: int(count)
                for index, (name, count) in enumerate(zip(self.label_set.all_names, rows.label_counts, strict=True))
                if count or index < len(self.label_set.labels)
            }
            for split, rows in self.splits.items()
        }

    def tokenize(
        self,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        model: ModelSource,
        scratch: Path,
        findings: Findings,
    ) -> Tokenized:
        _compare_labels(self.label_set, model, findings)
        partition = with_validation(self.splits, settings, model, findings)
        if partition.scored.any():
            check_measured(self.splits["train"], self.splits["train"].keep(partition.scored), self.label_set, findings)
        _check_targets(settings, partition.val_rows, findings)
        if _keeps_every_weight(settings, self.label_set, model):
            findings.note("epochs is 0 and no label is new, so the weights stay as they are. Nothing is learned.")
            partition = replace(partition, trained_on=rows_trained_on(Path(model.checkpoint)))
        config = config.model_copy(update={"training_format": self.training_format})
        extras = {LABEL_TEXTS: self.label_texts, UNLABELLED: self.unlabelled}
        return tokenize_splits(partition, extras, settings, tokenizer, config, model, scratch, findings)


def read_dataset(settings: Settings, inputs: Inputs, findings: Findings) -> LabelledDataset | None:
    """None if the training file's labels cannot be read at all."""
    tables = read_labelled(settings, inputs, findings)
    with findings.collecting():
        label_set, parsed = read_labels(tables, settings, inputs, findings)
        if label_set:
            every = {
                split: _rows(table, split, parsed.get(split), label_set, settings, findings)
                for split, table in tables.items()
                if table.has(settings.input_cols)
            }
            splits = {split: rows if split == "test" else rows.keep(rows.labelled) for split, rows in every.items()}
            label_texts = None
            with findings.collecting():
                label_texts = read_label_texts(settings, inputs, label_set, findings)
            unlabelled = _unlabelled(every["train"]) if "train" in every else None
            return LabelledDataset(label_set, splits, tables["train"].format, label_texts, unlabelled)
    return None


def read_for_evaluation(model: StoredModel, findings: Findings) -> tuple[LabelSet, Rows, int]:
    """As a job reads its test file, but with the model's labels. Also counts the rows that it was trained on."""
    settings, manifest = model.settings, model.manifest
    table = read_to_score(model, findings)
    parsed = read_labels_to_score(table, model, findings)
    found = parsed.names
    label_set = LabelSet(manifest.labels, manifest.multi_label, tuple(sorted(set(found) - set(manifest.labels))))
    rows = _rows(table, "test", parsed, label_set, settings, findings)
    require_labelled(rows, findings)

    if (unknown := rows_with(rows.targets, range(len(manifest.labels), len(label_set.all_names)))).size:
        cause = f"The model does not have the label {names(label_set.unseen, 5)}, which appears"
        findings.warnings.append(rows.locations.fault(unknown, cause, "It cannot answer these rows correctly."))
    return label_set, rows, count_trained_on(model, rows, findings)


def _unlabelled(rows: Rows) -> Rows:
    """Evenly spread, if there are more than are worth predicting. A repeat of a labelled row needs no label."""
    missing, kept = np.flatnonzero(~rows.labelled), np.zeros(len(rows), bool)
    if missing.size:
        missing = missing[~np.isin(rows.fingerprints[missing], rows.fingerprints[rows.labelled])]
    kept[missing[:: 1 + len(missing) // MAX_UNLABELLED]] = True
    return rows.keep(kept)


def _rows(
    table: Table, split: str, parsed: ParsedLabels | None, label_set: LabelSet, settings: Settings, findings: Findings
) -> Rows:
    if parsed is None:
        return make_rows(table, split, None, settings, findings, len(label_set.all_names))
    labels = RowLabels(parsed.labelled, parsed.blank, align(parsed, label_set.all_names))
    return make_rows(table, split, labels, settings, findings)


def _check_targets(settings: Settings, val_rows: int, findings: Findings) -> None:
    if settings.target_precision and not val_rows:
        findings.error("target_precision needs validation rows to choose its cut-off on. Set val_file, or add rows.")
    elif settings.target_precision and val_rows * (1.001 - settings.target_precision) < MIN_MISTAKES:
        findings.warn(
            f"{plural(val_rows, 'validation row')} are too few to set the cut-off for target_precision accurately."
        )
    if settings.min_label_precision and not val_rows:
        findings.error("min_label_precision needs validation rows to choose thresholds on. Set val_file, or add rows.")


def _earlier_classifier(model: ModelSource) -> Manifest | None:
    saved = describe_saved(model.checkpoint) if model.has_weights and isinstance(model.checkpoint, Path) else None
    return saved if saved and saved.task == "classification" else None


def _keeps_every_weight(settings: Settings, label_set: LabelSet, model: ModelSource) -> bool:
    if settings.epochs != 0 or settings.max_steps or settings.numeric_cols or settings.categorical_cols:
        return False
    return (earlier := _earlier_classifier(model)) is not None and set(label_set.labels) <= set(earlier.labels)


def _compare_labels(label_set: LabelSet, model: ModelSource, findings: Findings) -> None:
    """What labels mean is not inherited, since the new file may be for another task. It seldom is."""
    if not (earlier := _earlier_classifier(model)):
        return
    first, is_new = label_set.labels[0], set(earlier.labels).isdisjoint(label_set.labels)
    if is_new and earlier.label_ids and earlier.label_ids.keys() >= set(label_set.labels):
        findings.warn(
            f"The labels are numbers, which the starting model read as ids: {first} was "
            f"{quote(earlier.label_ids[first])}. Here they are new labels. To keep the names, set label_file."
        )
    elif not is_new and earlier.multi_label != label_set.multi_label:
        kind = "multi-label" if earlier.multi_label else "single-label"
        fix = " To keep it so, set multi_label to true." * earlier.multi_label
        findings.warn(f"The starting model is {kind}, and the new one will not be.{fix}")


def check_starting_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    """What the file lacks is not inherited, so the new model may read less than the earlier one."""
    if not (earlier := _earlier_classifier(model)):
        return
    lost = [f"the column {quote(name)}" for name in earlier.other_cols if name not in settings.input_cols]
    if (
        earlier.labels
        and not (Path(model.checkpoint).parent / TRAINED_ROWS).exists()
        and Path(model.checkpoint).name == "model_out"
    ):
        findings.note(
            "The starting model has no record of its training rows. If any are scored here, the score is too high."
        )
    if earlier.long_text != "truncate" and settings.long_text == "truncate":
        lost.append(f"long texts by {earlier.long_text}")
    if lost:
        findings.warn(
            f"The starting model read {listing(lost)}, and this job does not. "
            "To keep them, give the same columns and settings as in its training."
        )
