"""TF-IDF features, for the linear baselines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.settings.schema import LITTLE_DATA

# These keep a baseline to seconds.
MAX_ROWS, MAX_CELLS, MAX_CHARACTERS = 50_000, 3_000_000, 20_000_000
MAX_WEIGHTS = 20_000_000
TEXT_CHARACTERS = 20_000
BLOCK = 4096
MIN_SPACES = 0.04  # of all characters; Chinese, Japanese and Thai have fewer


@dataclass(frozen=True)
class Tfidf:
    rows: Indices  # the sample of training rows that it was fitted on
    features: Any  # theirs, with those of the numeric and categorical columns
    transform: Callable[[Indices], Iterator[Any]]  # the features of rows to score, a block at a time


def fit_tfidf(train: Store, training_rows: Indices, scored: Store, outputs: int) -> Tfidf | None:
    """None if the rows hold no words."""
    sample = np.random.default_rng(0).permutation(training_rows)[: min(MAX_ROWS, MAX_CELLS // outputs)]
    texts = []
    size = 0
    for record in train.records(sample):
        texts.append(_text(record))
        size += len(texts[-1])
        if size > MAX_CHARACTERS:
            break
    spaced = sum(text.count(" ") for text in texts) > MIN_SPACES * size
    vectorizer = TfidfVectorizer(
        analyzer="word" if spaced else "char",
        token_pattern=r"[^\s!-/:-@\[-`{-~]+|[!?]" if spaced else None,  # \w would cut words at Indic vowel signs
        # On little data nearly every pair of words is unique, and they drown the words themselves.
        ngram_range=(1, 1) if spaced and len(texts) <= LITTLE_DATA else (1, 2),
        sublinear_tf=True,
        max_features=MAX_WEIGHTS // outputs,
    )
    try:
        words = vectorizer.fit_transform(texts)
    except ValueError:
        return None
    sample = sample[: len(texts)]
    width = max(train.column_width, scored.column_width)

    def beside_columns(words: Any, store: Store, rows: Indices) -> Any:
        return sparse.hstack([words, store.column_features(rows, width)], "csr") if width else words

    def transform(rows: Indices) -> Iterator[Any]:
        for block in (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK)):
            yield beside_columns(vectorizer.transform(map(_text, scored.records(block))), scored, block)

    return Tfidf(sample, beside_columns(words, train, sample), transform)


def _text(record: dict[str, str]) -> str:
    return " ".join(record.get(key, "")[:TEXT_CHARACTERS] for key in ("text", "text_pair"))
