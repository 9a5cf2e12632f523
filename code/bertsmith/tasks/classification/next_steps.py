"""What to do next: labels that are worth a second look, and unlabelled rows that are worth labelling."""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from bertsmith.data.table import Indices, Matrix
from bertsmith.files import ORIGINAL_LABEL
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification.postprocessing import labels_cell, postprocess
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.supervised.reporter import MAX_SUSPECTS, source_cells
from bertsmith.tasks.supervised.scorer import Unlabelled
from bertsmith.tasks.supervised.spec import Target

MAX_POWER, ENOUGH_LABELS = 4, 100  # of a row's uncertainty, as its weight. benchmarks/README.md has the runs
MAX_SEEDED = 1000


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
            ORIGINAL_LABEL: val.cell_of(val.truth[index]),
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
    for index in worth_labelling(features, uncertainty, parts[0].labelled, target.settings.label_budget):
        store, row = places[index]
        (source,) = store.records(np.array([row]))
        (example,) = store.examples(np.array([row]))
        chosen = [label_set.labels[label] for label in np.flatnonzero(predictions.chosen[index])]
        answer: Cells = {
            "predicted": labels_cell(chosen, label_set.multi_label),
            "confidence": np.float32(predictions.confidence[index]),
            "label": "",
        }
        yield source_cells(source) | dict(example.cells) | answer


def worth_labelling(features: Matrix, uncertainty: Matrix, labelled: int, count: int) -> Indices:
    """The row in the middle of each of `count` clusters, from the largest, so that each label speaks for many rows.

    At first every row weighs the same. As the `labelled` rows grow, the clusters move to where the model is unsure.
    """
    _, distinct = np.unique(features, axis=0, return_index=True)  # a repeat needs no second label
    distinct = np.sort(distinct)
    if len(distinct) <= count:
        return distinct[np.argsort(-uncertainty[distinct], kind="stable")]
    points = normalize(features[distinct] - features[distinct].mean(axis=0))
    weights = np.maximum(uncertainty[distinct], 1e-3) ** (MAX_POWER * min(1, labelled / ENOUGH_LABELS))
    # Seeding with k-means++ would take minutes for thousands of clusters.
    init = "k-means++" if count <= MAX_SEEDED else "random"
    clusters = KMeans(count, init=init, n_init=1, max_iter=15, random_state=0).fit(points, sample_weight=weights)
    distances = np.linalg.norm(points - clusters.cluster_centers_[clusters.labels_], axis=1)
    sizes = np.bincount(clusters.labels_, weights)[clusters.labels_]
    order = np.lexsort((distances, clusters.labels_, -sizes))
    is_first = np.diff(clusters.labels_[order], prepend=-1) != 0
    return distinct[order[np.argsort(~is_first, kind="stable")][:count]]  # a cluster may have been left empty
