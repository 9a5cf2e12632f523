"""A model's record of the rows that it has learned from, so that no score is ever taken on them. It holds no text."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bertsmith.data.repeats import tells_rows_apart
from bertsmith.data.rows import Fingerprints, Rows
from bertsmith.data.table import Mask
from bertsmith.errors import UserError, first_line
from bertsmith.migration import in_old_record
from bertsmith.models.layout import Layout


@dataclass(frozen=True)
class TrainedRows:
    fingerprints: Fingerprints = field(default_factory=lambda: np.zeros(0, np.uint64))

    @classmethod
    def of_model(cls, checkpoint: Path) -> "TrainedRows":
        """Empty for a model that kept no record."""
        layout = Layout.around(checkpoint)
        return cls.load(layout.trained_rows) if layout.has(layout.trained_rows) else cls()

    @classmethod
    def load(cls, path: Path) -> "TrainedRows":
        try:
            return cls(np.load(path, allow_pickle=False).astype(np.uint64))
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"Cannot be read ({first_line(error)}). Copy the model again.", str(path)) from None

    def save(self, path: Path) -> None:
        np.save(path, self.fingerprints)

    def including(self, rows: Rows, learned: Mask) -> "TrainedRows":
        """A looser kind of repeat is recorded only where it still tells most of the rows apart."""
        exact, *looser = (each[learned] for each in _kinds(rows))
        telling = [each for each in looser if tells_rows_apart(each, exact)]
        return TrainedRows(np.unique(np.concatenate([self.fingerprints, exact, *telling])))

    def holds(self, rows: Rows) -> Mask:
        if not self.fingerprints.size:
            return np.zeros(len(rows), bool)
        found = np.isin(_kinds(rows), self.fingerprints).any(axis=0)
        return found | in_old_record(rows, self.fingerprints)


def lacks_record(checkpoint: Path) -> bool:
    """Whether it lies in a trained model's folder that has none, as fast-bert's do."""
    layout = Layout.around(checkpoint)
    return layout.is_trained and not layout.trained_rows.exists()


def _kinds(rows: Rows) -> list[Fingerprints]:
    """From the strictest."""
    if rows.cells:
        return [rows.fingerprints_with_cells, rows.fingerprints, rows.near_fingerprints]
    return [rows.fingerprints, rows.near_fingerprints]
