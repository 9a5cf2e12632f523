"""What the server has done: Prometheus metrics, drift from the validation rows, and a summary for the log."""

import threading
from collections import Counter as Tally
from collections import deque
from collections.abc import Callable
from itertools import chain

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from bertsmith.models.manifest import Manifest
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction, score_confidence

RECENT_ROWS = 1000  # from which drift is measured
MIN_DRIFT_ROWS = 50
RECENT_REQUESTS = 100_000  # whose latencies the summary keeps
LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
FLAGS = ("abstained", "truncated")


class Monitor:
    """It is given predictions and never texts, so none can reach the log."""

    def __init__(self, manifest: Manifest, version: str, engine: str, queue: Callable[[], int]) -> None:
        self._manifest = manifest
        self._version = version
        self._queue = queue
        self._labels_of = TASKS[manifest.task].labels_of
        self._registry = registry = CollectorRegistry()
        self._lock = threading.Lock()
        self._since_summary = Tally[str]()
        self._latencies = deque[float](maxlen=RECENT_REQUESTS)
        self._recent = deque[tuple[float, list[str]]](maxlen=RECENT_ROWS)  # each row's confidence and labels

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"bertsmith_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"bertsmith_{name}", meaning, registry=registry).set_function(read)

        ProcessCollector(registry=registry)
        Info("bertsmith_model", "The model served", registry=registry).info({"version": version, "engine": engine})
        self._requests = counter("requests", "Requests to /invocations", "status")
        self._errors = counter("errors", "Requests that got an error")
        self._seconds = Histogram("bertsmith_request_seconds", "Latency", buckets=LATENCY_BUCKETS, registry=registry)
        self._rows = counter("rows", "Rows that were predicted")
        self._unreadable = counter("rows_unreadable", "Rows that got an error or a placeholder in a good response")
        self._flagged = {flag: counter(f"rows_{flag}", f"Rows whose prediction says {flag}") for flag in FLAGS}
        answered = counter("rows_answered", "Rows that were given a label", "label")
        self._answered = {label: answered.labels(label) for label in manifest.labels}
        gauge("queue_requests", "Requests in progress", queue)
        if manifest.reference:
            low = "The share of recent rows that are less confident than nine tenths of the validation rows"
            gauge("drift_low_confidence", low, lambda: self._drift().get("low_confidence", np.nan))
            mix = "The total variation distance between the recent labels and those given to the validation rows"
            gauge("drift_labels", mix, lambda: self._drift().get("labels", np.nan))

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._errors.inc(status >= 400)
        self._seconds.observe(seconds)
        with self._lock:
            self._since_summary.update(requests=1, errors=int(status >= 400))
            self._latencies.append(seconds)

    def count_unreadable(self, rows: int) -> None:
        self._unreadable.inc(rows)

    def count_row(self, prediction: Prediction, is_empty: bool) -> None:
        self._rows.inc()
        flags = [flag for flag in FLAGS if prediction.get(flag)]
        for flag in flags:
            self._flagged[flag].inc()
        labels = self._labels_of(prediction)
        for label in labels:
            self._answered[label].inc()
        with self._lock:
            self._since_summary.update(["rows", *flags])
            if self._manifest.reference and not is_empty:
                scores = np.fromiter(prediction["scores"].values(), float)
                self._recent.append((float(score_confidence(scores, self._manifest.multi_label)), labels))

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def summary(self) -> str:
        """Since the last one, in the form of the training log's metrics."""
        with self._lock:
            counts = self._since_summary
            self._since_summary = Tally()
            latencies = list(self._latencies)
            self._latencies.clear()
        values: dict[str, object] = {name: counts[name] for name in ("requests", "errors", "rows", *FLAGS)}
        values["queue"] = self._queue()
        if latencies:
            values |= {f"p{rank}_ms": f"{1000 * np.percentile(latencies, rank):.1f}" for rank in (50, 99)}
        values |= {f"drift_{name}": f"{value:.3f}" for name, value in self._drift().items()}
        return f"Model {self._version}: " + " ".join(f"{name}={value};" for name, value in values.items())

    def _drift(self) -> dict[str, float]:
        with self._lock:
            recent = list(self._recent)
        reference = self._manifest.reference
        if not reference or len(recent) < MIN_DRIFT_ROWS:
            return {}
        confidences, labels = zip(*recent, strict=True)
        drift = {"low_confidence": float(np.mean(np.array(confidences) < reference.low_confidence))}
        if counts := Tally(chain(*labels)):
            shares = np.array([counts[label] for label in self._manifest.labels]) / counts.total()
            drift["labels"] = float(np.abs(shares - reference.label_shares).sum() / 2)
        return drift
