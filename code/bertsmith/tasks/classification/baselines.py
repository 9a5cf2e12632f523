"""What a classifier must beat: always giving the most common answer, and a linear model on TF-IDF."""

import numpy as np
from sklearn.svm import LinearSVC

from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.supervised.metrics import Score
from bertsmith.tasks.supervised.scorer import baseline_answers
from bertsmith.tasks.supervised.tfidf import Tfidf, fit_tfidf


def majority_baseline(result: ClassResult, train: Store | None) -> Score:
    """The most common class; for multi-label, each label that most rows have."""
    label_set = result.target.labels
    labels = len(label_set.labels)
    if train and train.labelled.any():
        shares = train.label_totals(labels) / train.labelled.sum()
    else:
        shares = result.truth[result.counted, :labels].mean(axis=0)
    chosen = shares > 0.5 if label_set.multi_label else np.arange(labels) == shares.argmax()
    return result.score_of(np.tile(chosen, (len(result.scored), 1)))


def tfidf_baseline(result: ClassResult, train: Store) -> Score | None:
    """None if the training rows hold no words."""
    labels = len(result.target.labels.labels)
    multi_label = result.target.labels.multi_label
    sample_sizes = []

    def answer(training_rows: Indices, rows: Indices) -> Mask:
        tfidf = fit_tfidf(train, training_rows, result.store, labels)
        sample_sizes.append(len(tfidf.rows) if tfidf else 0)
        if tfidf is None:
            return np.zeros((len(rows), labels), bool)
        return _linear_answers(tfidf, train.targets(tfidf.rows, labels) >= POSITIVE, rows, multi_label)

    chosen = baseline_answers(answer, train, result)
    return result.score_of(chosen[result.scored], sample_sizes[0]) if all(sample_sizes) else None


def _linear_answers(tfidf: Tfidf, truth: Mask, rows: Indices, multi_label: bool) -> Mask:
    labels = truth.shape[1]
    weights = np.zeros((tfidf.features.shape[1], labels))
    biases = np.where(truth[0], np.inf, -np.inf)
    for label in np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0)):
        machine = LinearSVC(class_weight="balanced", random_state=0, tol=1e-2)
        machine.fit(tfidf.features, truth[:, label])
        weights[:, label], biases[label] = machine.coef_[0], machine.intercept_[0]
    margins = (block @ weights + biases for block in tfidf.transform(rows))
    chosen = [each > 0 if multi_label else np.arange(labels) == each.argmax(axis=1, keepdims=True) for each in margins]
    return np.concatenate(chosen)
