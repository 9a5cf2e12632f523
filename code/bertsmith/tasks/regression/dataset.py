"""A regression model's data: rows that are labelled with a number."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertsmith.data.checks import check_texts, detect_language
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import Rows
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.data.table import FileFormat
from bertsmith.errors import Findings, names
from bertsmith.files import Inputs
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import EvaluatedModel, Tokenized
from bertsmith.tasks.labelled import (
    read_labelled,
    read_to_score,
    require_labelled,
    tokenize_splits,
)
from bertsmith.tasks.partition import mark_repeats, partition_rows
from bertsmith.tasks.regression.values import check_values, read_values

MIN_INTERVAL_ROWS = 9  # the largest of fewer errors is exceeded by more than a tenth of new rows


@dataclass(frozen=True)
class RegressionDataset:
    splits: Mapping[str, Rows]
    training_format: FileFormat
    label_set: None = None

    def language(self) -> str | None:
        return detect_language(self.splits["train"].texts) if self.splits["train"] else None

    def label_counts(self) -> dict[str, dict[str, int]]:
        return {}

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
        partition = partition_rows(self.splits, settings, model, findings, saved)
        if partition.val_rows < MIN_INTERVAL_ROWS:
            findings.warn(
                f"The 90% interval needs at least {MIN_INTERVAL_ROWS} validation rows, and there are "
                f"{partition.val_rows}. Predictions will have none. Set val_file, or add rows."
            )
        config = config.model_copy(update={"training_format": self.training_format})
        return tokenize_splits(partition, {}, settings, tokenizer, config, model, scratch, findings)


def read_dataset(settings: Settings, inputs: Inputs, findings: Findings) -> RegressionDataset | None:
    if len(settings.label_col) > 1:
        findings.error(
            f"label_col is {names(settings.label_col)}, but regression predicts one number. Name one column."
        )
        return None
    tables = read_labelled(settings, inputs, findings)
    tables = {split: table for split, table in tables.items() if table.has(settings.input_cols)}
    if "train" not in tables or not tables["train"].has(settings.label_col):
        return None
    every = read_values(tables, settings, findings)
    splits = {split: rows if split == "test" else rows.keep(rows.labelled) for split, rows in every.items()}
    if splits["train"]:
        check_values(splits, findings)
    check_texts(splits, findings)
    return RegressionDataset(splits, tables["train"].format)


def read_for_evaluation(model: EvaluatedModel, findings: Findings) -> Rows:
    rows = read_values({"test": read_to_score(model, findings)}, model.settings, findings)["test"]
    require_labelled(rows, findings)
    return mark_repeats(model, rows, findings)
