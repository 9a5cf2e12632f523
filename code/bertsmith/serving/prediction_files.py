"""The rows that `predict` gives for a checked file, and writing them as CSV or JSON Lines."""

import csv
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from bertsmith.files import escape_formula
from bertsmith.models.manifest import Manifest
from bertsmith.serving.answer_cells import answer_cells, answer_names, empty_cells
from bertsmith.serving.files import CheckedFile
from bertsmith.serving.inputs import Predict, best_scores
from bertsmith.staging import replacing
from bertsmith.tasks.base import Cells


def write_predictions(checked: CheckedFile, predict: Predict) -> int:
    """Returns the number of rows."""
    count = 0
    with _opened(checked.out) as file:
        writer = csv.writer(file)
        if checked.format == "csv":
            writer.writerow(map(escape_formula, header_of(checked)))
        for row in prediction_rows(checked, predict):
            if checked.format == "csv":
                writer.writerow(map(_csv_cell, row.values()))
            else:
                print(json.dumps(row, ensure_ascii=False), file=file)
            count += 1
    return count


def prediction_rows(checked: CheckedFile, predict: Predict) -> Iterator[Cells]:
    """One for each row of the file, as it is answered."""
    for manifest, records, examples in checked.batches():
        copied = _copied(checked, manifest)
        for record, example, prediction in zip(records, examples, predict(examples), strict=True):
            row: Cells = {name: record.get(column, "") for name, column in copied.items()}
            if checked.format == "csv":
                yield row | answer_cells(example, prediction, manifest, checked.options)
            else:
                yield row | best_scores(prediction, manifest, checked.options.top_k)


def header_of(checked: CheckedFile) -> list[str]:
    manifest = checked.readings[0].manifest
    return list(_copied(checked, manifest) | empty_cells(manifest, checked.options))


def _copied(checked: CheckedFile, manifest: Manifest) -> dict[str, str]:
    """The file's columns that go into the predictions, by their names there."""
    kept = {column: column for column in checked.options.keep}
    name = checked.id_col
    if not name:
        return kept
    is_taken = name in answer_names(manifest, checked.options) or name in empty_cells(manifest, checked.options)
    return {"id" if name.isdecimal() or is_taken else name: manifest.id_col or ""} | kept


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file


def _csv_cell(cell: object) -> object:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, bool | list) else escape_formula(cell)
