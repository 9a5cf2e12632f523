"""What a model has to beat: the commonest answer, and a linear model on TF-IDF."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask

# These keep it to seconds.
MOST_ROWS, MOST_CELLS, MOST_CHARACTERS = 50_000, 3_000_000, 20_000_000
MOST_WEIGHTS = 20_000_000
TEXT_CHARACTERS = 20_000
BLOCK = 4096
LEAST_SPACES = 0.04  # of all characters; Chinese, Japanese and Thai have fewer


def majority(train: Store, labels: int, rows: int, multi_label: bool) -> Mask:
    """The commonest class; for multi-label, each label that most rows have."""
    totals = train.label_totals(labels)
    return np.tile(totals > len(train) / 2 if multi_label else np.arange(labels) == totals.argmax(), (rows, 1))


def tfidf(train: Store, scored: Store, rows: Indices, labels: int, multi_label: bool) -> tuple[Mask, int] | None:
    """The answers for `rows` of `scored`, and the number of rows it learned from. None if they hold no words."""
    sample = np.random.default_rng(0).permutation(len(train))[: min(MOST_ROWS, MOST_CELLS // labels)]
    texts, size = [], 0
    for record in train.records(sample):
        texts.append(_text(record))
        if (size := size + len(texts[-1])) > MOST_CHARACTERS:
            break
    spaced = sum(text.count(" ") for text in texts) > LEAST_SPACES * size
    vectorizer = TfidfVectorizer(
        analyzer="word" if spaced else "char",
        token_pattern=r"[^\s!-/:-@\[-`{-~]+|[!?]" if spaced else None,  # \w would cut words at Indic vowel signs
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=MOST_WEIGHTS // labels,
    )
    try:
        features = vectorizer.fit_transform(texts)
    except ValueError:
        return None
    sample, width = sample[: len(texts)], max(train.column_width, scored.column_width)

    def beside_columns(words: Any, store: Store, rows: Indices) -> Any:
        return sparse.hstack([words, store.column_features(rows, width)], "csr") if width else words

    features = beside_columns(features, train, sample)
    truth = train.targets(sample, labels) >= POSITIVE
    weights, biases = np.zeros((features.shape[1], labels)), np.where(truth[0], np.inf, -np.inf)
    for label in np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0)):
        machine = LinearSVC(class_weight="balanced" if multi_label else None, random_state=0, tol=1e-2)
        machine.fit(features, truth[:, label])
        weights[:, label], biases[label] = machine.coef_[0], machine.intercept_[0]

    answers = []
    for start in range(0, len(rows), BLOCK):
        block = rows[start : start + BLOCK]
        margins = (
            beside_columns(vectorizer.transform(map(_text, scored.records(block))), scored, block) @ weights + biases
        )
        answers.append(margins > 0 if multi_label else np.arange(labels) == margins.argmax(axis=1, keepdims=True))
    return np.concatenate(answers), len(texts)


def _text(record: dict[str, str]) -> str:
    return " ".join(record.get(key, "")[:TEXT_CHARACTERS] for key in ("text", "text_pair"))
