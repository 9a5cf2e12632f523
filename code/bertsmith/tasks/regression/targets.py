"""A regression model's targets: one number for each row."""

from collections.abc import Mapping
from typing import Self

from bertsmith.data.rows import RowLabels, Rows
from bertsmith.errors import Findings, names
from bertsmith.models.manifest import Manifest
from bertsmith.settings.schema import Settings
from bertsmith.tasks.regression.values import check_values, read_values
from bertsmith.tasks.supervised.targets import Reading, Targets

MIN_INTERVAL_ROWS = 9  # the largest of fewer errors is exceeded by more than a tenth of new rows


class ValueTargets(Targets):
    @classmethod
    def read(cls, reading: Reading, findings: Findings) -> tuple[Self, Mapping[str, RowLabels]] | None:
        settings = reading.settings
        if len(settings.label_col) > 1:
            findings.error(
                f"label_col is {names(settings.label_col)}, but regression predicts one number. Name one column."
            )
            return None
        tables = {split: table for split, table in reading.tables.items() if table.has(settings.input_cols)}
        if not (reading.model or ("train" in tables and tables["train"].has(settings.label_col))):
            return None
        return cls(), read_values(tables, settings, reading.corrections, findings)

    def check(self, splits: Mapping[str, Rows], settings: Settings, findings: Findings) -> None:
        if splits["train"]:
            check_values(splits, findings)

    def check_validation(
        self, train: Rows, val: Rows, settings: Settings, earlier: Manifest | None, findings: Findings
    ) -> None:
        if len(val) < MIN_INTERVAL_ROWS:
            findings.warn(
                f"The 90% interval needs at least {MIN_INTERVAL_ROWS} validation rows, and there are "
                f"{len(val)}. Predictions will have none. Set val_file, or add rows."
            )
