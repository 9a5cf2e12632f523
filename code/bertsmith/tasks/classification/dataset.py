"""A classifier's data: reading labelled rows, holding some out, and tokenizing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.checks import detect_language
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.data.sources import find_label_file
from bertsmith.data.table import FileFormat, Table
from bertsmith.errors import Findings, names, plural, quote
from bertsmith.files import Inputs
from bertsmith.models.manifest import Manifest
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import EvaluatedModel, Tokenized
from bertsmith.tasks.classification.label_checks import check_measured
from bertsmith.tasks.classification.label_reading import read_labels
from bertsmith.tasks.classification.label_set import (
    align,
    rows_with,
)
from bertsmith.tasks.classification.label_texts import read_label_texts
from bertsmith.tasks.classification.labels import ParsedLabels
from bertsmith.tasks.labelled import (
    RowLabels,
    make_rows,
    read_labelled,
    read_to_score,
    require_labelled,
    tokenize_splits,
)
from bertsmith.tasks.partition import mark_repeats, partition_rows
from bertsmith.tasks.retraining import check_labels_stay, earlier_model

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
    has_label_file: bool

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
        saved: SavedPlan | None,
    ) -> Tokenized:
        earlier = earlier_model(model, "classification")
        check_labels_stay(
            earlier, self.label_set.labels, self.label_set.labels if self.has_label_file else None, findings
        )
        if earlier and self.label_set.multi_label and not earlier.multi_label:
            findings.note("The starting model is single-label, and the new one will be multi-label.")
        if earlier and not self.has_label_file:
            _refuse_bare_ids(self.label_set, earlier, findings)
        if not (learns := _learns(settings, self.label_set, earlier)):
            findings.note("epochs is 0 and no label is new, so the weights stay as they are. Nothing is learned.")
        partition = partition_rows(self.splits, settings, model, findings, saved, learns)
        train = self.splits["train"]
        if val := partition.splits.get("val") or train.keep(partition.scored):
            check_measured(train, val, self.label_set, findings)
        _check_targets(settings, partition.val_rows, findings)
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
            has_label_file = find_label_file(settings, inputs, Findings()) is not None
            return LabelledDataset(label_set, splits, tables["train"].format, label_texts, unlabelled, has_label_file)
    return None


def read_for_evaluation(model: EvaluatedModel, findings: Findings) -> tuple[LabelSet, Rows]:
    """As a job reads its test file, but with the model's labels."""
    settings, manifest = model.settings, model.manifest
    table = read_to_score(model, findings)
    label_set, parsed = read_labels({"test": table}, settings, model.inputs, findings, model)
    assert label_set is not None
    rows = _rows(table, "test", parsed["test"], label_set, settings, findings)
    require_labelled(rows, findings)

    if (unknown := rows_with(rows.targets, range(len(manifest.labels), len(label_set.all_names)))).size:
        cause = f"The model does not have the label {names(label_set.unseen, 5)}, which appears"
        findings.warnings.append(rows.locations.fault(unknown, cause, "It cannot answer these rows correctly."))
    return label_set, mark_repeats(model, rows, findings)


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
        findings.error(
            "target_precision needs validation rows to choose its cut-off on. Set val_file, add rows, or set it to 0."
        )
    elif settings.target_precision and val_rows * (1.001 - settings.target_precision) < MIN_MISTAKES:
        findings.warn(
            f"{plural(val_rows, 'validation row')} are too few to set the cut-off for target_precision accurately."
        )
    if settings.min_label_precision and not val_rows:
        findings.error(
            "min_label_precision needs validation rows to choose thresholds on. Set val_file, add rows, or set it to 0."
        )


def _learns(settings: Settings, label_set: LabelSet, earlier: Manifest | None) -> bool:
    if settings.epochs != 0 or settings.max_steps or settings.numeric_cols or settings.categorical_cols:
        return True
    return earlier is None or not set(label_set.labels) <= set(earlier.labels)


def _refuse_bare_ids(label_set: LabelSet, earlier: Manifest, findings: Findings) -> None:
    """They may be the earlier labels, or those of another task."""
    first, is_new = label_set.labels[0], set(earlier.labels).isdisjoint(label_set.labels)
    if is_new and earlier.label_ids and earlier.label_ids.keys() >= set(label_set.labels):
        findings.error(
            f"The labels are numbers, which the starting model read as ids: {first} was "
            f"{quote(earlier.label_ids[first])}. Set label_file to a list of their names, or of the numbers themselves."
        )
