"""val_predictions.csv and test_result.csv."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bertsmith.data.label_set import LabelSet
from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.evaluation.metrics import THRESHOLD
from bertsmith.evaluation.scoring import Matrix

TOP = 3  # fast-bert's test_result.csv has three label and confidence pairs

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

Record = dict[str, object]


def write_val_predictions(path: Path, store: Store, scores: Matrix, label_set: LabelSet) -> None:
    def records() -> Iterator[Record]:
        for source, truth, row in zip(store.records(), _truths(store, label_set), scores, strict=True):
            chosen = np.flatnonzero(row > THRESHOLD) if label_set.multi_label else [row.argmax()]
            predicted = _cell([label_set.labels[index] for index in chosen], label_set)
            by_label = {f"score_{label}": score for label, score in zip(label_set.labels, row, strict=True)}
            yield {**source, "ground_truth": truth, "predicted": predicted, **by_label}

    _write(path, records())


def write_test_result(path: Path, store: Store, scores: Matrix, label_set: LabelSet) -> None:
    def records() -> Iterator[Record]:
        for source, truth, row in zip(store.records(), _truths(store, label_set), scores, strict=True):
            record: Record = {"text": source["text"], "ground_truth": truth}
            for place, index in enumerate(np.argsort(-row, kind="stable")[:TOP], 1):
                record |= {f"label_{place}": label_set.labels[index], f"confidence_{place}": row[index]}
            yield record | ({"id": source["id"]} if "id" in source else {})

    _write(path, records())


def as_text(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running a text as a formula."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def _truths(store: Store, label_set: LabelSet) -> Iterator[str]:
    names = label_set.all_names
    for row, labelled in enumerate(store.labelled):
        present = np.flatnonzero(store.targets(np.array([row]), len(names))[0] >= POSITIVE)
        yield _cell([names[index] for index in present], label_set) if labelled else ""


def _cell(labels: list[str], label_set: LabelSet) -> str:
    return json.dumps(labels, ensure_ascii=False) if label_set.multi_label else labels[0]


def _write(path: Path, records: Iterable[Record]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, record in enumerate(records):
            if number == 0:
                writer.writerow(record)
            writer.writerow(map(as_text, record.values()))
