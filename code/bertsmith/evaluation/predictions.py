"""val_predictions.csv and test_result.csv."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bertsmith.data.label_set import LabelSet
from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.evaluation.cells import TOP, Record, as_text, labels_cell, ranked_cells
from bertsmith.evaluation.decisions import Answers


def write_val_predictions(path: Path, store: Store, answers: Answers, label_set: LabelSet) -> None:
    def records() -> Iterator[Record]:
        for row, (source, truth) in enumerate(zip(store.records(), _truths(store, label_set), strict=True)):
            scores = zip(label_set.labels, answers.scores[row].astype(np.float32), strict=True)
            by_label = {f"score_{label}": score for label, score in scores}
            yield {**source, "ground_truth": truth, "predicted": _predicted(answers, row, label_set), **by_label}

    _write(path, records())


def write_test_result(path: Path, store: Store, answers: Answers, label_set: LabelSet) -> None:
    def records() -> Iterator[Record]:
        for row, (source, truth) in enumerate(zip(store.records(), _truths(store, label_set), strict=True)):
            scores = dict(zip(label_set.labels, answers.scores[row].astype(np.float32), strict=True))
            record: Record = {"text": source["text"], "ground_truth": truth, **ranked_cells(scores, TOP)}
            yield record | ({"id": source["id"]} if "id" in source else {})

    _write(path, records())


def _predicted(answers: Answers, row: int, label_set: LabelSet) -> str:
    chosen = [label_set.labels[index] for index in np.flatnonzero(answers.chosen[row])]
    return "" if answers.abstained[row] else labels_cell(chosen, label_set.multi_label)


def _truths(store: Store, label_set: LabelSet) -> Iterator[str]:
    names = label_set.all_names
    for row, labelled in enumerate(store.labelled):
        present = np.flatnonzero(store.targets(np.array([row]), len(names))[0] >= POSITIVE)
        yield labels_cell([names[index] for index in present], label_set.multi_label) if labelled else ""


def _write(path: Path, records: Iterable[Record]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, record in enumerate(records):
            if number == 0:
                writer.writerow(record)
            writer.writerow(map(as_text, record.values()))
