"""What to do next: labels that are worth a second look, and unlabelled rows that are worth labelling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bertsmith.data.rows import LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.files import write_csv
from bertsmith.models.manifest import Decisions
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification.evaluate import SplitResult
from bertsmith.tasks.classification.postprocessing import labels_cell, postprocess

MAX_SUSPECTS = 1000
TO_LABEL_ROWS = 100


@dataclass(frozen=True)
class Unlabelled:
    store: Store
    rows: Indices
    logits: Matrix
    features: Matrix


def write_suspect_labels(path: Path, val: SplitResult, label_set: LabelSet) -> None:
    """By the probability of the given label under a model that did not train on the row; of its least likely one."""
    predictions, width = val.cross_fitted, len(label_set.labels)
    truth = val.truth[:, :width]
    if label_set.multi_label:
        probability = np.where(truth, predictions.scores, 1 - predictions.scores).min(axis=1)
    else:
        probability = np.where(truth.any(axis=1), (predictions.scores * truth).sum(axis=1), 1.0)
    order = np.argsort(probability, kind="stable")[:MAX_SUSPECTS]

    def records() -> Iterator[Cells]:
        for index, source in zip(order, val.store.records(val.scored[order]), strict=True):
            given, predicted = (_cell(chosen[index], label_set) for chosen in (val.truth, predictions.chosen))
            yield _source(source) | {
                "label": given,
                "predicted": predicted,
                "probability": np.float32(probability[index]),
            }

    write_csv(path, records())


def write_to_label(path: Path, parts: Sequence[Unlabelled], decisions: Decisions, label_set: LabelSet) -> None:
    logits, features = (np.concatenate([getattr(part, name) for part in parts]) for name in ("logits", "features"))
    predictions = postprocess(
        decisions.model_copy(update={"abstention": None}), label_set.multi_label, logits, np.zeros(len(logits))
    )
    if label_set.multi_label:
        uncertainty = 1 - predictions.confidence
    else:
        uncertainty = 1 - np.ptp(np.sort(predictions.scores)[:, -2:], axis=1)  # by the margin between the top two
    places = [(part.store, row) for part in parts for row in part.rows]

    def records() -> Iterator[Cells]:
        for index in uncertain_and_diverse(uncertainty, features, TO_LABEL_ROWS):
            (source,) = places[index][0].records(np.array([places[index][1]]))
            answer = {"predicted": _cell(predictions.chosen[index], label_set)}
            yield _source(source) | answer | {"confidence": np.float32(predictions.confidence[index]), "label": ""}

    write_csv(path, records())


def uncertain_and_diverse(uncertainty: Matrix, features: Matrix, count: int) -> Iterator[int]:
    """Each next row has the largest product of its uncertainty and its cosine distance from those before it."""
    centred = features - features.mean(axis=0)
    directions = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    distance, is_open = np.ones(len(features)), np.ones(len(features), bool)
    while count and is_open.any():
        yield (row := int(np.where(is_open, uncertainty * distance, -1).argmax()))
        distance = np.minimum(distance, 1 - directions @ directions[row])
        is_open &= (features != features[row]).any(axis=1) & (distance > 1e-5)  # a repeat needs no second label
        count -= 1


def _source(record: Cells) -> Cells:
    return {"file": record["file"], "row": record["row"], "id": ""} | record


def _cell(chosen: Mask, label_set: LabelSet) -> str:
    return labels_cell([label_set.all_names[index] for index in np.flatnonzero(chosen)], label_set.multi_label)
