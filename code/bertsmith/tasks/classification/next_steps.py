"""What to do next: labels that are worth a second look, and unlabelled rows that are worth labelling."""

from collections.abc import Iterator, Sequence

import numpy as np

from bertsmith.data.table import Matrix
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification.postprocessing import labels_cell, postprocess
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.supervised.reporter import MAX_SUSPECTS, source_cells
from bertsmith.tasks.supervised.scorer import Unlabelled
from bertsmith.tasks.supervised.spec import Target

TO_LABEL_ROWS = 100


def suspect_labels(val: ClassResult) -> Iterator[Cells]:
    """By the probability of the given label under a model that did not train on the row; of its least likely one."""
    predictions, label_set = val.cross_fitted, val.target.labels
    truth = val.truth[:, : len(label_set.labels)]
    if label_set.multi_label:
        probability = np.where(truth, predictions.scores, 1 - predictions.scores).min(axis=1)
    else:
        probability = np.where(truth.any(axis=1), (predictions.scores * truth).sum(axis=1), 1.0)
    order = np.argsort(probability, kind="stable")[:MAX_SUSPECTS]
    for index, source in zip(order, val.store.records(val.scored[order]), strict=True):
        yield source_cells(source) | {
            "label": val.cell_of(val.truth[index]),
            "predicted": val.cell_of(predictions.chosen[index]),
            "probability": np.float32(probability[index]),
        }


def rows_to_label(parts: Sequence[Unlabelled], target: Target) -> Iterator[Cells]:
    label_set = target.labels
    logits = np.concatenate([part.logits for part in parts])
    features = np.concatenate([part.features for part in parts])
    decisions = target.manifest.decisions.model_copy(update={"abstention": None})
    predictions = postprocess(decisions, label_set.multi_label, logits, np.zeros(len(logits)))
    if label_set.multi_label:
        uncertainty = 1 - predictions.confidence
    else:
        uncertainty = 1 - np.ptp(np.sort(predictions.scores)[:, -2:], axis=1)  # by the margin between the top two
    places = [(part.store, row) for part in parts for row in part.rows]
    for index in uncertain_and_diverse(uncertainty, features, TO_LABEL_ROWS):
        store, row = places[index]
        (source,) = store.records(np.array([row]))
        chosen = [label_set.labels[label] for label in np.flatnonzero(predictions.chosen[index])]
        yield source_cells(source) | {
            "predicted": labels_cell(chosen, label_set.multi_label),
            "confidence": np.float32(predictions.confidence[index]),
            "label": "",
        }


def uncertain_and_diverse(uncertainty: Matrix, features: Matrix, count: int) -> Iterator[int]:
    """Each next row has the largest product of its uncertainty and its cosine distance from those before it."""
    centred = features - features.mean(axis=0)
    directions = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    distance = np.ones(len(features))
    is_open = np.ones(len(features), bool)
    while count and is_open.any():
        row = int(np.where(is_open, uncertainty * distance, -1).argmax())
        yield row
        distance = np.minimum(distance, 1 - directions @ directions[row])
        is_open &= (features != features[row]).any(axis=1) & (distance > 1e-5)  # a repeat needs no second label
        count -= 1
