"""How far a classifier's recent answers are from those that it gave its validation rows."""

import threading
from collections import Counter, deque
from itertools import chain

import numpy as np

from bertsmith.models.manifest import Manifest, Reference
from bertsmith.tasks.base import Prediction, score_confidence

RECENT_ROWS = 1000
MIN_ROWS = 50
MEASURES = {
    "low_confidence": "The share of recent rows that are less confident than nine tenths of the validation rows",
    "labels": "The total variation distance between the recent labels and those given to the validation rows",
}


class Drift:
    def __init__(self, manifest: Manifest, reference: Reference) -> None:
        self._manifest, self._reference = manifest, reference
        self._lock = threading.Lock()
        self._recent = deque[tuple[float, list[str]]](maxlen=RECENT_ROWS)  # each row's confidence and labels

    def add(self, answer: Prediction) -> None:
        scores = np.fromiter(answer["scores"].values(), float)
        confidence = float(score_confidence(scores, self._manifest.multi_label))
        with self._lock:
            self._recent.append((confidence, answer["labels"]))

    def measure(self) -> dict[str, float]:
        """Those of MEASURES that the rows so far allow."""
        with self._lock:
            recent = list(self._recent)
        if len(recent) < MIN_ROWS:
            return {}
        confidences, labels = zip(*recent, strict=True)
        drift = {"low_confidence": float(np.mean(np.array(confidences) < self._reference.low_confidence))}
        if counts := Counter(chain(*labels)):
            shares = np.array([counts[label] for label in self._manifest.labels]) / counts.total()
            drift["labels"] = float(np.abs(shares - self._reference.label_shares).sum() / 2)
        return drift

    def read(self, measure: str) -> float:
        return self.measure().get(measure, np.nan)
